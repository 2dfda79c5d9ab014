"""Keeps the credentials in a URL out of everything that is shown or stored."""

import base64
import html
import json
import re
from contextlib import suppress
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

_UNMISTAKABLE = 8  # characters. A shorter secret may be part of any word.


def split_url(url: str) -> SplitResult | None:
    """Return a URL's parts, or None if a part of its password could be taken for another part."""
    with suppress(ValueError):
        parts = urlsplit(url)
        # Reading the port checks it. An "@" further on means that a password was cut short.
        valid = parts.port != 0 and url.count("@") == parts.netloc.count("@")
        return parts if valid and url.lower().startswith(f"{parts.scheme}://") else None
    return None


def redact(url: str, *, marked: bool = True) -> str:
    """Return `url` without its user, password, query and fragment, even if it is malformed.

    If `marked`, stars show where they were; if not, what is left is still a usable URL.
    """
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url
    before, at, after = rest.rpartition("@")
    if re.search("[?#]", before):
        # Either the password holds a "?" or the query holds an "@": no part is surely harmless.
        return f"{scheme}://***"
    place = re.sub(r"(?s)([?#]).*", r"\1***" if marked else "", after)
    return f"{scheme}://{'***@' if at and marked else ''}{place}"


def login(url: str) -> tuple[str, str]:
    """Return the URL's user and password, decoded. Each is empty if the URL lacks it."""
    parts = urlsplit(url)
    return unquote(parts.username or ""), unquote(parts.password or "")


def censor(text: str, url: str, *keys: str) -> str:
    """Star out the URL's credentials and these keys. Servers and libraries quote them."""
    query = urlsplit(url).query
    secrets = [*keys, *login(url), query, *(value for _, value in parse_qsl(query))]
    if any(login(url)):
        # This is how the Authorization header carries them.
        secrets.append(base64.b64encode(":".join(login(url)).encode()).decode().rstrip("="))
    spellings = {spelling for secret in secrets if secret for spelling in _spellings(secret)}
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) < _UNMISTAKABLE:
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", text)
        else:
            text = text.replace(spelling, "***")
    return text


def _spellings(secret: str) -> set[str]:
    """The ways in which a server may quote a secret: as it is, or in JSON, a URL or a page."""
    in_json = json.dumps(secret)[1:-1]
    quoted = quote(secret, safe=""), html.escape(secret)
    return {secret, in_json, in_json.replace("/", "\\/"), *quoted}
