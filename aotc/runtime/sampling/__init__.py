"""What every family that generates shares: its settings, their file, and the rules on its logits."""
