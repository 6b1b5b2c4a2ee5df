"""Tools: Python callables and classes, and MCP servers."""
