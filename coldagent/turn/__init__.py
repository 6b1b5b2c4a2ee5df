"""Runs one turn, from request to response, for sync, async and streaming callers alike."""
