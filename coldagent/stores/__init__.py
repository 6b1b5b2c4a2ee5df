"""Keeps conversations' records in process memory, Redis, Memcached, SQL or an app's store."""
