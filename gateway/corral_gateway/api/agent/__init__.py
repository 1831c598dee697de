"""The tool loop over the MCP servers of a route."""
