"""Finds and reads a Hugging Face model's files. Nothing here imports torch."""
