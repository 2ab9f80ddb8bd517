"""Rewrites a decoder's trace into the form that the proof about its tokens and later passes expect."""
