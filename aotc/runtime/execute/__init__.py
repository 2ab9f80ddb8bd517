"""Checks a call against a program's contract, and runs the program's steps."""
