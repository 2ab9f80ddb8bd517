"""Manifests, and how a bundle is found among them. Nothing here imports torch."""
