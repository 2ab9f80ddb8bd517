"""Runs encoders: embedding, reranking and classification, of text or images."""
