"""Answers questions about a graph, and changes nothing."""
