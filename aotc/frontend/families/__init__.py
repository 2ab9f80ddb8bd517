"""Traces each family of transformers model."""
