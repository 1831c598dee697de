"""One gateway process: its parts, put together and served."""
