"""Typed records that tell the runtime what a program is. Nothing here imports torch."""
