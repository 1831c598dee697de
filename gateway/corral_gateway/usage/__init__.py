"""The ledger of requests and tokens, and this gateway's way to it."""
