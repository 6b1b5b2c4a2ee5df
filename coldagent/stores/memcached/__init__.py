"""Keeps records in Memcached."""
