"""Layers that both halves know, one to a file."""
