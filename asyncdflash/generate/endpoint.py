"""An OpenAI-compatible server, as both `generate` and `bench` address it and read its replies."""

import os
import re
from contextlib import suppress
from typing import Any

import httpx2
from pydantic import AliasChoices, AliasPath, Field

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.images import in_parts
from asyncdflash.errors import InputError
from asyncdflash_cache.credentials import censor, login, redact, split_url

REFUSALS = (400, 413, 422)  # the statuses that blame one request
CURES = {
    401: "set OPENAI_API_KEY to the server's key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the URL, and set generate.endpoint_model to the server's name for the model",
    429: "the account's quota is spent",
    503: "wait until the server has loaded its model",
}
# Where vLLM, SGLang and llama.cpp put an answer's tokens.
IDS = "choices.0.token_ids", "choices.0.response_token_ids", "__verbose.tokens"
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
_OUR_KEYS = ("finish_reason", "weight")  # A message of the API has no such keys.
# What llama.cpp's names add to the model's, as in Qwen3-8B-Q4_K_M.gguf or Qwen3-8B-GGUF:Q8_0.
_GGUF = re.compile(r"(?i)([-._](i?q\d\w*|b?f16|f32))?(-\d{5}-of-\d{5})?\.gguf$|-gguf(:\w+)?$")
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+/?$")


class Endpoint:
    """A server as the user named it with `flag`. `shown` is its URL, less any secret."""

    def __init__(self, url: str, flag: str) -> None:
        parts = split_url(url)
        if not (parts and parts.scheme in ("http", "https") and parts.hostname):
            raise InputError(
                f"{flag} should be like http://localhost:8000/v1; percent-encode any of / ? # @ "
                "in its password or its query"
            )
        path = (parts.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        self._parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, fragment="")
        self.shown = redact(self._parts.geturl(), marked=False)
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

    def said(self, response: httpx2.Response) -> str:
        """The start of a response's text, in one line and with no credentials."""
        return " ".join(self.censor(response.text).split())[:300]


def cards_in(listing: httpx2.Response) -> list[dict[str, Any]]:
    """The entries of a server's list of models. A gateway may have none."""
    with suppress(ValueError, LookupError, TypeError):
        return [card | {"id": str(card["id"])} for card in listing.json()["data"]]
    return []


def field_at(*paths: str) -> Any:
    """Declare an optional field of a reply, which lies at the first of these dotted paths."""
    parts = ([int(key) if key.isdigit() else key for key in path.split(".")] for path in paths)
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*one) for one in parts)))  # type: ignore[arg-type]


def sampling_fields(options: GenerateConfig) -> dict[str, Any]:
    """The sampling settings that are set, as all of vLLM, SGLang and llama.cpp take them."""
    fields = options.model_dump(include=_SAMPLING, exclude_none=True)
    if "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields["repetition_penalty"]  # llama.cpp's name
    if fields.get("top_k") == 0:
        fields["top_k"] = -1  # SGLang refuses 0, and the others take either.
    return fields


def sendable(messages: list[Message]) -> list[Message]:
    """Put the images inline, and give each tool call and its result the id that the API wants."""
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
        sent.append(in_parts(message))
    return sent


def same_name(one: str, other: str) -> bool:
    """Tell whether two names are of one model, as `model/` and `/models/model` are."""
    paths = (os.path.normpath(name.casefold()).split("/") for name in (one, other))
    shorter, longer = sorted(([p for p in path if p not in ("", "..")] for path in paths), key=len)
    return longer[-len(shorter) :] == shorter


def is_on_hub(model: str) -> bool:
    """Tell whether a name has the form of the hub's, `owner/name`."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)", model))


def is_name_for(served: str, model: str) -> bool:
    """Tell whether a server's name, which is what it was started with, stands for this model."""
    plain, folder = _GGUF.sub("", served), os.path.abspath(os.path.expanduser(model))
    if os.path.isabs(plain) and os.path.isdir(plain) and os.path.isdir(folder):
        return os.path.samefile(plain, folder)
    names = [served, _IN_HUB_CACHE.sub(r"\1/\2", served)]
    if plain != served:  # A GGUF file is named after its model, or lies in its folder.
        names += [os.path.basename(plain), os.path.dirname(served)]
    elif is_on_hub(model) and os.path.isabs(served) and not os.path.isdir(folder):
        names.append(os.path.basename(served.rstrip("/")))  # A download drops the owner's name.
    return any(same_name(name, model) or same_name(name, folder) for name in names if name)
