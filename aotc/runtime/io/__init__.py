"""Turns text, images and sound into tensors, and tokens back into text."""
