"""From a run to a server: exporting a drafter, merging an adapter, and measuring the gain."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BenchOptions:
    """The arguments of `bench` that are not config keys. Each is named after its flag."""

    run: Path | None
    concurrencies: list[int]
    limit: int | None
    server: str | None
    server_program: str | None
    server_args: str
    target_gguf: Path | None
    baseline: str | None
    drafter: str | None
