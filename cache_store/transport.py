"""Says whether what comes from a URL could be changed on its way here. Nothing here makes a request."""

import ipaddress
import urllib.request
from urllib.parse import urlsplit

from cache_store.errors import StoreError


def is_loopback(host: str | None) -> bool:
    """Whether a host is this machine by its very name. What a name server says could be forged too."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_protected(url: str, how: str) -> None:
    """Refuses plain HTTP that leaves this machine. `how` starts the error's sentence, and ends in a verb."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        return
    host = parts.hostname
    proxy = urllib.request.getproxies().get("http")
    if is_loopback(host) and proxy and not urllib.request.proxy_bypass(host or ""):
        host = urlsplit(proxy if "://" in proxy else f"http://{proxy}").hostname
    if not is_loopback(host):
        raise StoreError(
            f"{how} plain http to {host}, so anyone on the network could replace the code in a bundle",
            "use https://, or add --digest with the digest that the build printed",
        )
