"""This engine asks a server with an OpenAI-compatible chat completions API, such as vLLM's."""

import email.utils
import logging
import math
import os
import random
import re
import time
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit, urlunsplit

import aiohttp
import anyio
import orjson
from anyio.from_thread import start_blocking_portal

from asyncdflash.base.errors import InputError, RunError, first_line
from asyncdflash.config import Config
from asyncdflash.data.read.conversation import Message
from asyncdflash.generate.dialogue import Replies, Request
from asyncdflash.generate.engines.openai_messages import parse_reply, request_body

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds
LONGEST_RETRY_AFTER = 600.0
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
_CURES = {
    401: "set OPENAI_API_KEY to the server's key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the URL, and set generate.endpoint_model to the server's name for the model",
    429: "the account's quota is spent",
}


class _Transient(Exception):
    """Another try may cure this failure.

    `pause` is the seconds that the server asks us to wait. `empty` is the reply, if its only fault
    is that it has no text.
    """

    def __init__(self, reason: str, pause: float = 0, empty: Message | None = None) -> None:
        super().__init__(reason)
        self.pause, self.empty = pause, empty


class OpenAIEngine:
    """This `Engine` keeps `generate.concurrency` requests in flight, and retries failed ones."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokens = 0
        self._options = config.generate
        self._url, self._shown, self._secrets = _parse_url(config.generate.endpoint or "")
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY", "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError("OPENAI_API_KEY holds a line break or a non-ASCII character")
            if "@" in urlsplit(self._url).netloc:
                raise InputError("both --endpoint and OPENAI_API_KEY hold credentials; drop one")
            self._headers["Authorization"] = f"Bearer {key}"
            self._secrets.append(key)
        self._has_answered = False
        self._last_warning = -math.inf

    def check(self, request: Request) -> None:
        """Check nothing, since only the server knows its chat template."""

    def write(self, requests: list[Request], known: Replies) -> Generator[Replies, None, None]:
        """Yield replies as the server gives them, and `None` for a prompt that is too long."""
        self._has_answered |= any(known.values())
        waiting = [request for request in reversed(requests) if request.key not in known]
        with ExitStack() as stack:
            # The event loop has its own thread, so that writing to the disk never blocks it.
            portal = stack.enter_context(start_blocking_portal())
            session = stack.enter_context(
                portal.wrap_async_context_manager(portal.call(self._open))
            )
            jobs: dict[Any, str] = {}  # the key of each request in flight
            stack.callback(lambda: [job.cancel() for job in jobs])
            while waiting or jobs:
                while waiting and len(jobs) < self._options.concurrency:
                    request = waiting.pop()
                    jobs[portal.start_task_soon(self._ask, session, request)] = request.key
                done = wait(jobs, timeout=1, return_when=FIRST_COMPLETED).done
                yield {jobs.pop(job): job.result() for job in done if not job.exception()}
                for job in done:
                    job.result()  # Raised only now that the others' replies are saved.

    def close(self) -> None:
        """Do nothing, since no connection outlives a call of `write`."""

    def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._options.timeout_seconds),
            headers=self._headers,
        )

    async def _ask(self, session: aiohttp.ClientSession, request: Request) -> Message | None:
        body = orjson.dumps(request_body(request, self.config))
        tries = 0
        while True:
            tries += 1
            try:
                return await self._post(session, body, request.source)
            except _Transient as failure:
                reason = self._censor(str(failure))
                if tries > self._options.retries or failure.pause > LONGEST_RETRY_AFTER:
                    if failure.empty and self._has_answered:
                        return failure.empty  # The server works; this is the target's answer.
                    raise RunError(
                        f"{self._shown} gave no answer for {request.source} by try {tries} "
                        f"({reason}); check the server, then run the same command to resume"
                    ) from None
                backoff = min(FIRST_PAUSE * 2 ** min(tries - 1, 30), LONGEST_PAUSE)
                # Jitter keeps requests that failed together from returning together.
                pause = max(failure.pause, backoff * random.SystemRandom().uniform(0.5, 1))
            if time.monotonic() - self._last_warning > 10:
                self._last_warning = time.monotonic()
                log.warning("%s: %s; trying again in %.0f s", self._shown, reason, pause)
            await anyio.sleep(pause)

    async def _post(
        self, session: aiohttp.ClientSession, body: bytes, source: str
    ) -> Message | None:
        try:
            # A redirect could carry the prompts and the key to a host that the user never named.
            async with session.post(self._url, data=body, allow_redirects=False) as response:
                content = await response.read()
        except TimeoutError:
            seconds = self._options.timeout_seconds
            raise _Transient(f"no reply in generate.timeout_seconds = {seconds:g}") from None
        except aiohttp.ClientError as error:
            raise _Transient(first_line(error)) from None
        status = response.status
        if status != 200:
            text = content.decode(errors="replace")
            reason = f"HTTP {status}: {' '.join(self._censor(text).split())[:300]}"
            if status >= 500 or (status in (408, 409, 429) and "insufficient_quota" not in text):
                raise _Transient(reason, retry_after(response.headers))
            if status in (400, 413, 422) and _TOO_LONG.search(text):
                return None
            cure = _CURES.get(status, "check the URL, the row and the generate.* settings")
            raise InputError(f"{self._shown} refused {source} ({reason}); {cure}")
        try:
            message, tokens = parse_reply(content)
        except ValueError as error:
            raise _Transient(str(error)) from None
        self.tokens += tokens
        if not any(message.get(key) for key in ("content", "reasoning_content", "tool_calls")):
            raise _Transient("an empty answer", empty=message)
        self._has_answered = True
        return message

    def _censor(self, text: str) -> str:
        """Remove credentials from `text`. Servers and libraries quote keys and URLs in errors."""
        text = re.sub(r"(?<=://)[^/\s]*@", "", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks us to wait, or 0 if it does not say."""
    text = headers.get("Retry-After", "")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif ":" in text:
            seconds = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        else:
            seconds = float(text)
    except ValueError:
        return 0
    return seconds if seconds > 0 else 0


def _parse_url(endpoint: str) -> tuple[str, str, list[str]]:
    """Return the URL to post to, one that is safe to show, and the secrets in the first."""
    try:
        parts = urlsplit(endpoint)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("--endpoint (generate.endpoint) should be like http://localhost:8000/v1")
    path = (parts.path.rstrip("/") or "/v1").removesuffix("/chat/completions") + "/chat/completions"
    shown = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))
    secrets = [unquote(parts.password or parts.username or ""), parts.query]
    secrets += [value for _, value in parse_qsl(parts.query)]
    return parts._replace(path=path, fragment="").geturl(), shown, [s for s in secrets if s]
