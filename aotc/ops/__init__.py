"""Defines aotc's operators, and finds the operators and constants that a plan names."""
