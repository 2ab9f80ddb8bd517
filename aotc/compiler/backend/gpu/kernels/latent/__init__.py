"""The kernels of latent attention. `layers/latent/triton_backend.py` calls them."""
