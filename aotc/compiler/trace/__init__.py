"""Turns a call into a graph of plan steps, with Dynamo."""
