"""One file for each kind of vision tower, which both halves use."""
