"""Splits a graph into pieces and the cuts between them."""
