"""How aotc patches a library, and the private calls of torch that both halves make."""
