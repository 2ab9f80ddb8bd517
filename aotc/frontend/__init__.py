"""Turns a model name into traced programs, one file for each family."""
