"""An OpenAI-compatible server's address, credentials and client, for `generate` and `bench`."""

import os
from urllib.parse import urlsplit, urlunsplit

import httpx2

from asyncdflash.data.read.conversation import Message
from asyncdflash.errors import InputError
from asyncdflash_cache.credentials import censor, login

REFUSALS = (400, 413, 422)  # the statuses that blame one request
_OUR_KEYS = ("finish_reason", "weight")  # A message of the API has no such keys.


class Endpoint:
    """A server as the user named it with `flag`. `shown` is its chat URL, less any secret."""

    def __init__(self, url: str, flag: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InputError(f"{flag} should be like http://localhost:8000/v1")
        path = (parts.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        host = parts.netloc.rpartition("@")[2]
        self._parts = parts._replace(netloc=host, path=path, fragment="")
        self.shown = urlunsplit((parts.scheme, host, f"{path}/chat/completions", "", ""))
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a line break or a non-ASCII character")
        if key and "@" in parts.netloc:
            raise InputError(
                f"both {flag.split()[0]} and OPENAI_API_KEY hold credentials; drop one"
            )
        self._url, self._key = url, key

    def url(self, route: str, versioned: bool = True) -> str:
        """The URL of a route under /v1, or else beside it."""
        path = self._parts.path if versioned else self._parts.path.removesuffix("/v1")
        return self._parts._replace(path=f"{path}/{route}").geturl()

    def connect(self, timeout_seconds: float) -> httpx2.AsyncClient:
        """A client that sends the credentials, and tries nothing twice."""
        secure, limits = self._parts.scheme == "https", httpx2.Limits(max_connections=None)
        return httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            auth=login(self._url) if any(login(self._url)) else None,
            timeout=timeout_seconds,
            # A redirect or a proxy would carry the prompts and the key to a host never named.
            follow_redirects=False,
            transport=httpx2.AsyncHTTPTransport(verify=secure, limits=limits),
        )

    def censor(self, text: str) -> str:
        """Remove credentials from `text`. Servers and libraries quote keys and URLs in errors."""
        return censor(text, self._url, self._key)


def sendable(messages: list[Message]) -> list[Message]:
    """Give each tool call and its result an id, which the API wants and many data sets lack."""
    sent = []
    open_calls: list[str] = []
    for turn, message in enumerate(messages):
        message = {key: value for key, value in message.items() if key not in _OUR_KEYS}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": f"c{turn:04}{index:04}"} | call for index, call in enumerate(calls)
            ]
            open_calls = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and open_calls:
            message.setdefault("tool_call_id", open_calls.pop(0))
        sent.append(message)
    return sent
