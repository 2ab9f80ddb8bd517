"""The server's errors, in the shape that OpenAI's clients read."""

import json

from starlette.responses import Response

from aotc.errors import Error, InputMismatch, UsageError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Refusal(Exception):
    """An answer with an error's status. `param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    def as_json(self) -> str:
        """The body of the answer, or the data of a stream's last event."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})

    def response(self) -> Response:
        """The whole answer."""
        return Response(self.as_json(), self.status, _HEADERS.get(self.status), "application/json")


def refusal_of(error: Error) -> Refusal:
    """A 400 for what the model refuses of a call, and a 500 for any other error of aotc's."""
    message = f"{error.message}; {error.hint}" if error.hint else error.message
    if not isinstance(error, UsageError | InputMismatch):
        return Refusal(message, status=500)
    # Clients shorten a chat when they see this code.
    return Refusal(message, code="context_length_exceeded" if "past the context length" in message else None)


def check_limit(count: int, most: int, what: str, param: str | None, status: int = 400) -> None:
    """Refuses a request that has more than `most` of something."""
    if count > most:
        raise Refusal(f"the request has {count:,} {what}, and the limit is {most:,}", param, status)
