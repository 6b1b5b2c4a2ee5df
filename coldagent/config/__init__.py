"""Configuration: key spelling, the accepted keys, settings and agent files."""
