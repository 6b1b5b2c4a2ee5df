"""Reads and validates configuration, from arguments, settings and agent files."""
