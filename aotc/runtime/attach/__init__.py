"""Runs compiled programs in the place of the forwards of a live module."""
