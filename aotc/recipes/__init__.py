"""The options of a build, from flags, keywords or a file. Nothing here imports torch."""
