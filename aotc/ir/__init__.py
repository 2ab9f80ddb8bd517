"""Plans as plain data, which both halves read. Nothing here imports torch."""
