"""The decoder that `aotc.load` returns, and the checks on its arguments."""
