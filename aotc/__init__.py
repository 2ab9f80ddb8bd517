"""Ahead-of-time compiler and artifact cache for PyTorch models."""
