"""Runs encoder-decoders: translation, summaries and speech to text."""
