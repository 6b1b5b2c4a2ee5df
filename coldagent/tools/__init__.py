"""Turns the app's functions, objects and MCP servers into tools, and runs calls to them."""
