"""The SQLite and PostgreSQL stores, which share their SQL."""
