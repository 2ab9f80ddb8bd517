"""Builds a user's module or function."""
