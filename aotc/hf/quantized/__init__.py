"""The formats of quantized checkpoints, one library's to a file, read from configs alone."""
