"""`verify`: checks a cache's bytes, and compares its bundles with their eager models."""
