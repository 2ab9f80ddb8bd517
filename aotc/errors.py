"""The errors that aotc raises on purpose."""


class Error(Exception):
    """A failure with a known cause: one sentence, and a hint that says what to do next."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class UsageError(Error):
    """A choice, flag or recipe that is not valid."""


class CacheMiss(Error):
    """No bundle in the cache serves this model on this machine."""


class InputMismatch(Error):
    """A call that the bundle was not built for."""


class CorruptArtifact(Error):
    """A file in the cache is missing, or is not what its manifest says."""


class BuildError(Error):
    """A model that could not be traced or compiled, or could not be served correctly."""


class BadConfig(BuildError):
    """A config that makes no model. A build adds the lines of the fields that the message speaks of."""


class FallbackWarning(UserWarning):
    """A call, or a part of one, did not run compiled code."""
