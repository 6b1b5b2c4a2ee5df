"""Keeps records in Redis or Valkey."""
