"""Turns traced programs into a bundle: transform, partition, compile, publish."""
