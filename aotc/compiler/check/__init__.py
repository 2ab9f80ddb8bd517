"""Compares compiled code with the steps that it was compiled from, on inputs made up for the piece."""
