"""Latent attention, whose keys and values are a linear map of one narrow tensor for each token."""
