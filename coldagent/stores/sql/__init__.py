"""Keeps records in SQLite or PostgreSQL, with SQL that the two share."""
