"""The layers that aotc runs itself, one to a file. Both halves import them, and they import neither."""
