"""The `doctor` command's report, and its check of the installed packages, which needs no torch."""

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

_ABSENT = "(not installed)"


@dataclass(frozen=True)
class Check:
    """The outcome of one check. The detail of a failure ends with its cure."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def judged(name: str, found: str, faults: list[str]) -> Check:
    """Make a check that fails with the faults or, with none, passes with what was `found`."""
    return Check(name, "failed", ". ".join(faults)) if faults else Check(name, "passed", found)


def versions() -> str:
    """Name our version, torch's and transformers', as `--version` prints them."""
    names = "asyncdflash", "torch", "transformers"
    return ", ".join(f"{name} {_version(name)}" for name in names)


def check_versions() -> Check:
    """Check each dependency's version. A checkout that is not installed has no list of them."""
    faults = []
    listed = metadata.requires("asyncdflash") if _version("asyncdflash") != _ABSENT else None
    for wanted in map(Requirement, listed or []):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        found = _version(wanted.name)
        # Vendors' images hold pre-releases of torch, which count as the release.
        if found == _ABSENT or Version(found).base_version not in wanted.specifier:
            faults.append(f"{wanted.name} {found} will not do. Run pip install '{wanted}'")
    return judged("versions", f"{versions()}, Python {platform.python_version()}", faults)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _ABSENT
