"""An OpenAI-compatible server's address, credentials and client, for `generate` and `bench`."""

import base64
import html
import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit, urlunsplit

import httpx2
import openai

from asyncdflash.base.errors import InputError
from asyncdflash.data.read.conversation import Message

REFUSALS = (400, 413, 422)  # the statuses that blame one request
_UNMISTAKABLE = 8  # characters. A shorter secret may be part of any word.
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
        login, _, host = parts.netloc.rpartition("@")
        self._parts = parts._replace(netloc=host, path=path, fragment="")
        self.shown = urlunsplit((parts.scheme, host, f"{path}/chat/completions", "", ""))
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a line break or a non-ASCII character")
        if key and login:
            raise InputError(
                f"both {flag.split()[0]} and OPENAI_API_KEY hold credentials; drop one"
            )
        secrets = [key, parts.query, *(value for _, value in parse_qsl(parts.query))]
        self._authorization = {"Authorization": f"Bearer {key}"} if key else {}
        if login:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._authorization = {"Authorization": f"Basic {token}"}
            secrets += [password or user, token.rstrip("=")]
        self.headers: Any = self._authorization or {"Authorization": openai.omit}
        self._secrets = {form for secret in secrets if secret for form in _spellings(secret)}

    def url(self, route: str, versioned: bool = True) -> str:
        """The URL of a route under /v1, or else beside it."""
        path = self._parts.path if versioned else self._parts.path.removesuffix("/v1")
        return self._parts._replace(path=f"{path}/{route}").geturl()

    def connect(self, timeout_seconds: float) -> httpx2.AsyncClient:
        """A client that sends the credentials, and tries nothing twice."""
        return httpx2.AsyncClient(
            headers=self._authorization,
            timeout=timeout_seconds,
            # A redirect or a proxy would carry the prompts and the key to a host never named.
            follow_redirects=False,
            transport=httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None)),
        )

    def client(
        self, *inspectors: Callable[[httpx2.Response], Awaitable[None]], **options: Any
    ) -> openai.AsyncOpenAI:
        """A client that shows each response to the inspectors. Send `headers` with a request."""
        connections = httpx2.AsyncClient(
            # A redirect or a proxy would carry the prompts and the key to a host never named.
            follow_redirects=False,
            transport=httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None)),
            event_hooks={"response": [*inspectors]},
        )
        return openai.AsyncOpenAI(
            base_url=self.shown, api_key="none", http_client=connections, **options
        )

    def censor(self, text: str) -> str:
        """Remove credentials from `text`. Servers and libraries quote keys and URLs in errors."""
        text = re.sub(r"(?<=://)[^/\s]*@", "", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) < _UNMISTAKABLE:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
            else:
                text = text.replace(secret, "***")
        return text


def _spellings(secret: str) -> set[str]:
    """The ways in which a server may quote a secret: as it is, or in a URL, JSON or a page."""
    in_json = json.dumps(secret)[1:-1]
    quoted = quote(secret, safe=""), html.escape(secret)
    return {secret, in_json, in_json.replace("/", "\\/"), *quoted}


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
