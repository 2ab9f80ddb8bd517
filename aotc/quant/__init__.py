"""Weight formats, the family of layouts that aotc's own belong to, and the operators that serve them all."""
