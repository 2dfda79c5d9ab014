"""Runs `llama-server` on loopback for as long as a `with` block lasts."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

INSTALLED = Path(__file__).parents[2] / ".tools/llama-server"  # by install.sh
# By default keys and values are rounded to float16, which can flip a near tie.
EXACT = ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]


@contextmanager
def llama_server(*flags: object, installed: Path = INSTALLED) -> Iterator[httpx2.Client]:
    """A client of a server with one slot and one thread, unless `flags` say otherwise."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [installed / "bin/llama-server", "--host", "127.0.0.1", "--port", port, "--offline"]
    # Its threads wait by spinning, so on a busy machine several are far slower than one.
    command += ["--metrics", "--ctx-size", 1024, "--parallel", 1, "--threads", 1, *flags]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)
    with client, subprocess.Popen(list(map(str, command))) as server:
        try:
            while not is_up(client):
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server ended with status {server.returncode}")
                time.sleep(0.05)
            yield client
        finally:
            server.kill()


def complete(client: httpx2.Client, prompt: list[int], limit: int) -> dict:
    """The server's greedy reply, with its `tokens` and `timings`."""
    body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
    return client.post("/completion", json=body).raise_for_status().json()


def counters(client: httpx2.Client) -> tuple[int, int]:
    """How many drafts the server has verified, and how many drafted tokens it has accepted."""
    lines = client.get("/metrics").raise_for_status().text.splitlines()
    found = dict(line.rsplit(" ", 1) for line in lines if line.startswith("llamacpp:"))
    name = "llamacpp:spec_decode_num_{}_total"
    return int(found[name.format("drafts")]), int(found[name.format("accepted_tokens")])


def is_up(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
