"""This package connects to Model Context Protocol servers and offers their tools."""
