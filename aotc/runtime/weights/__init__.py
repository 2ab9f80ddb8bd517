"""Reads checkpoints and adapters, and places their tensors on a device."""
