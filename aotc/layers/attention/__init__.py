"""Causal attention: the layer, how it is found in a model, and its backends."""
