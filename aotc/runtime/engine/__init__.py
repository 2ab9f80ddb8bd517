"""Serves a decoder: a paged KV store, continuous batching, sampling and CUDA graphs."""
