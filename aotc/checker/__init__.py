"""Runs artifacts beside the steps that they were compiled from, in a process that may crash."""
