"""Runs a bundle. Imports no Dynamo, Inductor, Triton or transformers."""
