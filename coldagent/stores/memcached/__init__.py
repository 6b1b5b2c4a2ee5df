"""The Memcached store."""
