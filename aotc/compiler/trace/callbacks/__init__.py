"""Traces a layer whose KV cache and attention stay in Python, as cuts that call back into it."""
