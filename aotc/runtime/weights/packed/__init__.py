"""Reads the weights of quantized checkpoints, and repacks them on the device."""
