"""Checks the installed packages by their metadata, so that even a broken one can be named."""

import platform
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from asyncdflash.doctor.check import Check, judged

_ABSENT = "(not installed)"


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
