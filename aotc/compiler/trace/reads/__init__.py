"""Learns what a trace of a user's module read, so that the runtime can check it."""
