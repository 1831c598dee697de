"""Where a gateway gets its settings and its snapshot."""
