"""The release of aotc that this is."""

__version__ = "0.2.0"
