"""The `cache` commands. None of them imports torch."""

import math
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from asyncdflash_cache import Cache, Remote, commands
from asyncdflash_cache.commands import Description, Transfer, describe
from asyncdflash_cache.errors import InputError, RunError, excerpt
from asyncdflash_cache.signing import Signer, fingerprint, generate_keys, read_public_key
from asyncdflash_cli.options import Json, print_result

app = typer.Typer(
    help="Look after the compile cache, and share it between machines.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        metavar="DIR",
        help="The local cache. Default: ASYNCDFLASH_CACHE_DIR, else your cache folder.",
    ),
]
Keys = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="KEY", help="A key, or its start. Repeat for more."),
]
Store = Annotated[str, typer.Argument(metavar="REMOTE", help="A folder or an fsspec URL.")]
Timeout = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="The longest wait for one bundle.")
]

_TIMEOUT_SECONDS = 300.0
_MAX_AGE_DAYS = 30.0
_MAX_GB = 10.0


def _example(arguments: str) -> str:
    # The backspace keeps the line from being wrapped.
    return f"\b\nExample:\n  asyncdflash cache {arguments}"


@app.command("list", epilog=_example("list --json"))
def list_bundles(folder: Folder = None, as_json: Json = False) -> None:
    """List the local bundles, last used first."""
    cache = _cache(folder)
    bundles = describe(cache, [])
    lines = [
        f"{one.key}  {_size(one.bytes):>9}  {_time(one.last_used)}  {_state(one)}"
        for one in bundles
    ]
    if lines:
        lines.insert(0, f"{'KEY':32}  {'SIZE':>9}  {'LAST USED':16}  STATE")
    total = _size(sum(one.bytes for one in bundles))
    lines.append(f"{_bundles(len(bundles))}, {total}, in {cache.root}")
    print_result(bundles, "\n".join(lines), as_json)


@app.command(epilog=_example("show 3f9a"))
def show(
    key: Annotated[str, typer.Argument(metavar="KEY", help="A key, or its start.")],
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Show a bundle's manifest, with the fields of its key."""
    for one in describe(_cache(folder), [key], verify=True):
        rows = {"key": one.key, "path": one.path, "state": _state(one), "size": _size(one.bytes)}
        rows["last used"] = _time(one.last_used)
        if one.created:
            rows["created"] = _time(one.created)
            rows["unpacked"] = f"{_size(one.unpacked_bytes or 0)} in {one.files} files"
        print_result(
            one, "\n\n".join(_aligned(part) for part in (rows, one.fields) if part), as_json
        )
        _fail_if_unusable([one])


@app.command(epilog=_example("verify --key 3f9a"))
def verify(keys: Keys = None, folder: Folder = None, as_json: Json = False) -> None:
    """Check every byte of the local bundles. The status is 1 if one is unusable."""
    cache = _cache(folder)
    bundles = describe(cache, keys or [], verify=True)
    value = [{"key": one.key, "ok": not one.problem, "problem": one.problem} for one in bundles]
    text = "\n".join(f"{one.key}  {one.problem or 'ok'}" for one in bundles)
    print_result(value, text or f"no bundles in {cache.root}", as_json)
    _fail_if_unusable(bundles)


@app.command(epilog=_example("prune --max-age-days 7 --max-gb 2"))
def prune(
    max_age_days: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Remove what went unused for this long.")
    ] = None,
    max_gb: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Remove the least recently used, down to this size."),
    ] = None,
    keys: Keys = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Remove old bundles and tokenised data, but nothing that a live run needs.

    With no limit and no --key, the limits are 30 days and 10 GB.
    """
    for flag, limit in (("--max-age-days", max_age_days), ("--max-gb", max_gb)):
        if limit is not None and not 0 <= limit < math.inf:
            raise InputError(f"{flag} must be a number from 0 up, not {limit:g}")
    if max_age_days is None and max_gb is None and not keys:
        max_age_days, max_gb = _MAX_AGE_DAYS, _MAX_GB
    pruned = commands.prune(
        _cache(folder),
        prefixes=keys or [],
        max_age_days=max_age_days,
        max_bytes=None if max_gb is None else max_gb * 1e9,
        dry_run=dry_run,
    )
    verb = "would remove" if dry_run else "removed"
    lines = [f"{key}  {verb}" for key in pruned.removed]
    lines += [f"{path}  {verb}" for path in pruned.other_paths]
    lines += [f"{key}  kept: a live run uses it" for key in pruned.in_use]
    lines.append(
        f"{verb} {_bundles(len(pruned.removed))} ({_size(pruned.freed_bytes)}), "
        f"leaving {_size(pruned.kept_bytes)}"
    )
    if pruned.token_bytes_freed or pruned.token_bytes_kept:
        lines.append(
            f"{verb} {_size(pruned.token_bytes_freed)} of tokenised data, "
            f"leaving {_size(pruned.token_bytes_kept)}"
        )
    print_result(pruned, "\n".join(lines), as_json)


@app.command(epilog=_example("keygen team"))
def keygen(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The files' path, less the suffix.")],
    as_json: Json = False,
) -> None:
    """Write NAME.key, to sign with, and NAME.pub, for others to trust."""
    private, public = generate_keys(name)
    short = fingerprint(read_public_key(public))
    print_result(
        {"private_key": str(private), "public_key": str(public), "fingerprint": short},
        f"wrote {private} (keep it secret) and {public} (fingerprint {short})",
        as_json,
    )


@app.command(epilog=_example("push s3://my-bucket/bundles --sign team.key"))
def push(
    remote: Store,
    sign: Annotated[
        Path | None, typer.Option(metavar="KEYFILE", help="The private key to sign with.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="With --sign, replace another signer's build.")
    ] = False,
    keys: Keys = None,
    timeout: Timeout = _TIMEOUT_SECONDS,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Copy local bundles to a store. Without --key, all of them."""
    store = Remote(remote, [], False, timeout)
    signer = Signer(sign) if sign else None
    transfers = commands.push(_cache(folder), store, keys or [], signer, replace)
    _report_transfers(transfers, store, as_json)


@app.command(epilog=_example("pull s3://my-bucket/bundles --trust team.pub"))
def pull(
    remote: Store,
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="PUBFILE", help="Accept what this key signed. Repeat for more."),
    ] = None,
    allow_unsigned: Annotated[
        bool,
        typer.Option(
            "--allow-unsigned",
            help="Accept bundles that no trusted key signed. A bundle is a program.",
        ),
    ] = False,
    keys: Keys = None,
    timeout: Timeout = _TIMEOUT_SECONDS,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Copy a store's bundles to the local cache. Without --key, all of them."""
    store = Remote(remote, trust or [], allow_unsigned, timeout)
    _report_transfers(commands.pull(_cache(folder), store, keys or []), store, as_json)


def _cache(folder: Path | None) -> Cache:
    if folder is None:
        from asyncdflash.config import CacheConfig

        folder = CacheConfig().folder
    cache = Cache(folder)
    if cache.root.is_file():
        raise InputError(f"{cache.root} is a file: --dir or ASYNCDFLASH_CACHE_DIR names a folder")
    return cache


def _report_transfers(transfers: list[Transfer], store: Remote, as_json: bool) -> None:
    text = "\n".join(f"{one.key}  {one.result}" for one in transfers)
    print_result(transfers, text or f"no bundles in {store.name}", as_json)
    if refused := [one for one in transfers if one.result == "refused"]:
        raise RunError("\n".join(f"refused bundle {one.key}: {one.reason}" for one in refused))


def _fail_if_unusable(bundles: list[Description]) -> None:
    if lines := [f"cannot use {one.path}: {one.problem}" for one in bundles if one.problem]:
        lines.append("The next warmup rebuilds it, and `cache prune --key KEY` removes it.")
        raise RunError("\n".join(lines))


def _state(one: Description) -> str:
    signed = f"signed by {', '.join(one.signed_by)}" if one.signed_by else "unsigned"
    return (one.problem or signed) + (", in use" if one.in_use else "")


def _aligned(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(excerpt(f"{name:{width}}  {text}", 4096) for name, text in rows.items())


def _bundles(count: int) -> str:
    return f"{count} bundle{'' if count == 1 else 's'}"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"
