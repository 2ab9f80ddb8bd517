"""The models that `aotc.load` returns, one for each family."""
