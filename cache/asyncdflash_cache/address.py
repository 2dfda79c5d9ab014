"""Parses a store's URL, and keeps its credentials out of everything that is shown."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from asyncdflash_cache.errors import UsageError, excerpt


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


@dataclass(frozen=True)
class Address:
    """A store's URL, with the parts that may be secret held apart from those that can be shown."""

    scheme: str
    bare: str  # the URL with no credentials, and no slash at its end
    user: str = field(repr=False)
    password: str = field(repr=False)
    query: list[tuple[str, str]] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Split a URL, or raise `UsageError` if it is malformed."""
        try:
            parts = urlsplit(url)
            # Reading the port checks it. An "@" further on means a password was cut short.
            valid = parts.scheme and parts.port != 0 and url.count("@") == parts.netloc.count("@")
        except ValueError:
            valid = False
        if not valid or not url.lower().startswith(f"{parts.scheme}://"):
            raise UsageError(
                f"{redact(url)} is not a URL of the form scheme://[user:password@]host/path: "
                "percent-encode any of / ? # @ inside its parts"
            )
        return cls(
            parts.scheme,
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}",
            unquote(parts.username or ""),
            unquote(parts.password or ""),
            parse_qsl(parts.query, keep_blank_values=True),
        )

    def describe(self, error: BaseException) -> str:
        """Put a library's error into one line, with this address's credentials taken out."""
        text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+", "", str(error))
        secrets = [self.user, self.password, *(value or name for name, value in self.query)]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            for form in (secret, quote(secret, safe="")):
                # A short one, such as the 1 of "?v=1", is starred out only as a whole word.
                edge = r"[\w.]" if len(form) < 6 else "(?!)"
                text = re.sub(f"(?<!{edge}){re.escape(form)}(?!{edge})", "***", text)
        return f"{type(error).__name__}: {excerpt(text, 300)}".removesuffix(": ")
