"""Gives the digest that a bundle holds in the place of a string of a user's module."""

import hashlib


def text_digest(text: str) -> str:
    """What a bundle holds in the place of `text`, such as `text 2c26b46b68ffc68f`."""
    return f"text {hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
