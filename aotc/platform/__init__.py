"""This machine and this process, and the hardware that code is built for. Nothing here imports torch."""
