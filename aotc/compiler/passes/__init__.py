"""Rewrites of a graph, between the trace and the partition."""
