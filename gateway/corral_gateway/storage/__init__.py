"""The database that holds chats and usage: SQLite or PostgreSQL."""
