"""Tells the secrets in a URL from the parts that say which server or model it names."""

import hashlib
import re
from urllib.parse import unquote, unquote_plus

_URL = re.compile(
    r"(?P<scheme>[^:/?#]*://)?"
    # The second form is a password with an unescaped / ? or #, which no parser would take for one.
    r"(?:(?P<login>[^/?#]*|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*)@)?"
    r"(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?",
    re.DOTALL,
)
_URL_IN_TEXT = re.compile(r"\b[A-Za-z]+://\S+?(?=[,.'\"`)\]}]*(?:\s|$))")
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|passphrase|signature|credentials?|authori[sz]ation|authentication)$"
    r"|(^|_)(auth|pass|pwd?|sig|jwt|bearer|hmac|session|session_?id|secret|password)(_|$)"
    r"|^(code|user|user_?name|login|expires|(api|access)_?key.*|x_(amz|goog)_.*)$"
)
_PUBLIC_NAME = re.compile(r"model|deployment|engine|version|revision|region|provider|routing|route")
_KEY_FORMAT = re.compile(r"(sk|pk|rk|xai|nvapi|pplx)[-_]\S{8}|(hf|gsk|ghp)_\w{16}|AIza\S{16}|eyJ\S{16}")
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}|[a-z\d]{20}|[a-f\d]{8}-[a-f\d]{4}-|secret", re.I)
_DIGEST = re.compile(r"hidden-[0-9a-f]{12}")


def without_secrets(url: str) -> str:
    """The URL without its user, its password and the query parameters that are credentials.

    A parameter that may be either a credential or a choice of model has its value replaced by a hash, so that
    it tells two servers apart and reveals nothing. Applying this twice changes nothing more.
    """
    parameters = filter(None, map(_shown, _parameters(url)))
    return f"{without_query(url)}?{'&'.join(parameters)}".removesuffix("?")


def without_query(url: str) -> str:
    """The URL without its user, its password and its whole query."""
    parts = _parts(url)
    return parts["scheme"].lower() + parts["place"]


def secrets_of(url: str) -> set[str]:
    """The values that `without_secrets` takes out, both as they are written and decoded."""
    hidden = [parameter for parameter in _parameters(url) if _shown(parameter) != parameter]
    written = [*_parts(url)["login"].split(":", 1), *(parameter.split("=", 1)[-1] for parameter in hidden)]
    return {form for value in written for form in (value, unquote(value), unquote_plus(value)) if form}


def scrubbed(text: str) -> str:
    """A message, without the secrets of any URL that it quotes."""
    return _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]) if secrets_of(url[0]) else url[0], text)


def lacks_a_value(url: str) -> bool:
    """Whether `without_secrets` has put a hash in place of a value, so that the URL cannot be used."""
    return any(_DIGEST.fullmatch(parameter.split("=", 1)[-1]) for parameter in _parameters(url))


def is_secret_name(name: str) -> bool:
    """Whether a parameter of this name holds a credential, as `api-key` and `accessToken` do."""
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()))


def _parts(url: str) -> dict[str, str]:
    match = _URL.match(url)
    assert match
    return match.groupdict("")


def _parameters(url: str) -> list[str]:
    return list(filter(None, _parts(url)["query"].split("&")))


def _shown(parameter: str) -> str | None:
    """One `name=value` as it may be written down, or None if it is a credential."""
    written, equals, value = parameter.partition("=")
    if not value.strip("="):  # A bare value, which may end in base64's padding.
        written, equals, value = "", "", parameter
    name, value = unquote_plus(written), unquote(value)
    public, secret = _PUBLIC_NAME.search(name.lower()), is_secret_name(name)
    if _DIGEST.fullmatch(value):
        return parameter
    if not public and (secret or _KEY_FORMAT.match(value)):
        return None
    if secret or _KEY_FORMAT.match(value) or (not public and _RANDOM.search(value)):
        digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()[:12]
        return f"{written}{equals}hidden-{digest}"
    return parameter
