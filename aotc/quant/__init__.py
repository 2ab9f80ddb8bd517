"""Weight formats, one to a file, and the operators that serve them all."""
