"""What the compiler and the runtime share: plain data, and no torch."""
