"""Finds, checks and runs a server's own programs for `bench`."""

import logging
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import anyio
import httpx2
from packaging.version import Version

from asyncdflash import files, process
from asyncdflash.errors import InputError, RunError
from asyncdflash.generate.endpoint import Endpoint
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.outputs.serving import PROGRAMS, quote
from asyncdflash.programs import Program
from asyncdflash.serve.server import Server

log = logging.getLogger(__name__)

_OLDEST = {VLLM: Version("0.32.0"), SGLANG: Version("1.0.1")}
_LLAMA_CPP_BUILD = "b11549"  # the oldest that is known to take every kind
_COUNTS = {VLLM: "", SGLANG: " --enable-metrics", LLAMA_CPP: " --metrics"}
_ERROR = re.compile(r"(?:Error|Exception)\b|\berror\b|\bfailed\b|^\S+ E ")


@contextmanager
def _guarded(line: str, program: str, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a shell line. Its processes have all gone, and freed their memory, after the block."""
    words = ["bash", "-c", f"exec env {line}"]
    with files.create(output, files.PRIVATE) as written:  # A server may log the prompts.
        started = Program(words, process.environment_for(program), written)
    with closing(started):
        yield started.process


def _last_words(output: Path) -> str:
    """The lines of a log that tell of errors, or else its end."""
    lines = [line.strip() for line in output.read_text(errors="replace").splitlines()]
    said = [*dict.fromkeys([*filter(_ERROR.search, lines)] or filter(None, lines))][-6:]
    return "".join(f"\n  {line[:400]}" for line in said) + f"\nIts whole output is in {output}"


def run_tool(words: list[str], output: Path) -> str:
    """Run one of a server's tools to its end, and return what it printed."""
    with _guarded(" ".join(map(quote, words)), words[0], output) as child:
        if status := child.wait():
            ending = process.how_it_ended(status)
            raise RunError(f"`{' '.join(words[:2])}` {ending}:{_last_words(output)}")
    return output.read_text(errors="replace")


def find_program(server: str, given: str | None) -> str:
    """The absolute path of a server's program."""
    if found := shutil.which(os.path.expanduser(given or PROGRAMS[server])):
        return os.path.abspath(found)
    where = f"--server-program {given} is not a program" if given else "it is not on PATH"
    raise InputError(
        f"cannot start {server}, as {where}. Install it, and pass the path of its "
        f"`{PROGRAMS[server]}` as --server-program"
    )


def check_version(server: str, program: str, method: str, output: Path) -> None:
    """Refuse a server that is too old for a drafter of this `method`."""
    if server == LLAMA_CPP:  # A build from a source archive does not know its number.
        if f"draft-{method}" not in run_tool([program, "--help"], output):
            raise InputError(
                f"{program} has no --spec-type draft-{method}; name the `llama-server` of "
                f"llama.cpp's build {_LLAMA_CPP_BUILD} or newer"
            )
        return
    said = run_tool([program, "--version" if server == VLLM else "version"], output)
    found = re.findall(r"^(?:sglang version: )?(\d+\.\d+\.\d+)", said, re.MULTILINE)
    if not found:
        raise InputError(f"{program} gives no version of {server}; name its `{PROGRAMS[server]}`")
    if Version(found[-1]) < _OLDEST[server]:
        raise InputError(
            f"{program} is {server} {found[-1]}; upgrade to {_OLDEST[server]} or newer. To measure "
            "it anyway, start it yourself and pass --endpoint"
        )


def local_options(server: str) -> tuple[str, Endpoint]:
    """The options that put a server on a free port of loopback with its counts on, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port}{_COUNTS[server]}"
    return options, Endpoint(f"http://127.0.0.1:{port}/v1", server)


@asynccontextmanager
async def running(
    server: str, program: str, line: str, endpoint: Endpoint, output: Path, patience: float
) -> AsyncIterator[Server]:
    """Start a server by its line, and stop it after the block.

    It may take as long as it needs to start, while it prints something every `patience` seconds.
    """
    log.debug("starting %s", line)
    with _guarded(line, program, output) as child:
        async with endpoint.connect(patience) as client:
            while not await _is_up(client, endpoint):
                if (status := child.poll()) is not None:
                    trouble = process.how_it_ended(status)
                elif time.time() - output.stat().st_mtime > patience:
                    trouble = f"was silent for generate.timeout_seconds ({patience:g})"
                else:
                    await anyio.sleep(0.1)
                    continue
                raise RunError(
                    f"{server} {trouble} as it started:{_last_words(output)}. Any option that it "
                    f"needs goes in --server-args. Its line was:\n  {line}"
                )
            try:
                yield Server(endpoint, client, server)
            except RunError as error:
                raise RunError(f"{error}:{_last_words(output)}") from None


async def _is_up(client: httpx2.AsyncClient, endpoint: Endpoint) -> bool:
    with suppress(httpx2.TransportError):
        return (await client.get(endpoint.url("health", versioned=False), timeout=30)).is_success
    return False
