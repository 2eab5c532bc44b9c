"""Errors, settings and the cache. Nothing here knows of graphs."""
