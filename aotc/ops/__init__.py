"""Cut ops: their schemas, and their implementations in plain torch."""
