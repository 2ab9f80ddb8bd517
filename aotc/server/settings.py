"""What the flags of `aotc serve` say, and the socket that they ask for. It imports no torch."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from aotc.errors import Error, UsageError
from aotc.server import limits

KEY_VARIABLE = "AOTC_API_KEY"
BACKLOG = 4096
_HOST = r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?"
_ORIGIN = rf"[a-z][a-z0-9+.-]*://{_HOST}"


@dataclass(frozen=True)
class Settings:
    """Where the server listens, whom it admits, and the name of its model."""

    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_queue: int = limits.QUEUE
    key: str | None = field(default=None, repr=False)


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def host_name(header: str) -> str | None:
    """A Host header without its port, or None if it is malformed."""
    found = re.fullmatch(_HOST, header.lower())
    return found[1] if found else None


def allowed_host(text: str) -> str:
    """The value of an --allowed-host, as requests are compared with it."""
    name = text if text == "*" else host_name(text)
    if name is None:
        raise UsageError(f"--allowed-host takes a name, not {text!r}", "write it as in llm.example.com")
    return name


def allowed_origin(text: str) -> str:
    """The value of an --allowed-origin, as a browser would send it."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(_ORIGIN, origin):
        raise UsageError(
            f"--allowed-origin takes a scheme and a host, not {text!r}",
            "write it as in https://chat.example.com or http://localhost:3000",
        )
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Clients that connect wait there until the server runs."""
    address = host.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server(
            (address, port), family=family, backlog=BACKLOG, dualstack_ipv6=address == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise Error(
            f"cannot listen on {host} port {port}: {cause}", "choose another with --host or --port"
        ) from None
    # Connections inherit this. asyncio sets it only on sockets of its own making.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
