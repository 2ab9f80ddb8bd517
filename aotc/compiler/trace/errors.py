"""The error of a trace."""

from aotc.errors import BuildError


class TraceError(BuildError):
    """Code that could not be traced. `where` is the file and line, if they are known.

    `is_model_error` says that the code would have raised if it had been run, so the tracer is not the cause.
    """

    def __init__(self, reason: str, where: str = "", is_model_error: bool = False) -> None:
        super().__init__(f"{where}: {reason}" if where else reason)
        self.reason, self.where, self.is_model_error = reason, where, is_model_error


class Refusal(TraceError):
    """Code that does what no plan can, so that it is no use to trace it again with more constants."""
