"""Has Inductor generate C++ for a piece, on any target."""
