"""The release of aotc that this is."""

__version__ = "0.3.0"
