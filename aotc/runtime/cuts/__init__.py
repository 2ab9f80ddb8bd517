"""Serves the cuts of a decoder that keep state."""
