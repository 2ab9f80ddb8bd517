"""Makes a transformers model from its config, and prepares it for a trace."""
