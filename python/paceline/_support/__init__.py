"""Plumbing that every layer above the core uses. It holds no policy."""
