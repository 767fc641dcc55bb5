"""Who may reach the server: anyone with the key, or without one, only programs on this machine."""

import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from lm_assets.errors import UserError
from lm_assets.serving.api_errors import ApiError

KEY_VARIABLE = "LM_ASSETS_API_KEY"


def api_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def listen(host: str, port: int, key: str) -> socket.socket:
    if not (key or _is_loopback(host)):
        raise UserError(f"--host {host} would let other machines in; set {KEY_VARIABLE} to a secret first.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".").lower()
        raise UserError(
            f"Cannot listen on {host}, port {port}: {cause}; give another --port or --host."
        ) from None


def check_caller(headers: Mapping[str, str], key: str) -> None:
    if key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(given.strip().encode("latin-1"), os.fsencode(key))
        if not (same and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return
    # A browser marks what a page sends. A page whose domain resolves to this machine gives that as `Host`.
    from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
    with suppress(ValueError):
        if not from_page and _is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or ""):
            return
    message = f"Without {KEY_VARIABLE}, this server answers only at a loopback address, and no web page."
    raise ApiError(403, message)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
