"""Chats that the gateway keeps for its callers."""
