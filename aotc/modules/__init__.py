"""What both halves know of a live module: its marks, facts, signature and containers."""
