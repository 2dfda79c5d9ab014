"""Uploads a drafter's folder to the hub, with no path of this machine in it."""

import logging
import tempfile
from pathlib import Path

import orjson
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from asyncdflash import files
from asyncdflash.errors import Error, InputError, RunError, first_line
from asyncdflash.files import expanded
from asyncdflash.outputs.results import ExportResult
from asyncdflash.outputs.serving import quote
from asyncdflash.serve.export import opened

log = logging.getLogger(__name__)

_CONFIG, _WEIGHTS, _CARD = "config.json", "model.safetensors", "README.md"
_STAND_INS = {"target": "TARGET_FOLDER", "base": "BASE_FOLDER"}


def to_hub(source: Path, name: str, step: int | None = None, public: bool = False) -> ExportResult:
    """Publish a drafter and its model card, in a repository that is private unless `public`."""
    _check_name(name)
    with opened(expanded(source), step) as (drafter, step, findings):
        address = _upload(drafter.folder, name, public)
    return ExportResult(drafter=address, step=step, findings=findings)


def _check_name(name: str) -> None:
    """Refuse what is not a repository's full name."""
    try:
        validate_repo_id(name)
        if "/" not in name:
            raise HFValidationError("it has no owner")
    except HFValidationError as error:
        raise InputError(f"--hub takes OWNER/NAME, and not {name} ({error})") from None


def _upload(folder: Path, name: str, public: bool) -> str:
    """Commit a drafter's three files, and return the repository's address."""
    files: dict[str, bytes | Path] = {**_without_paths(folder), _WEIGHTS: folder / _WEIGHTS}
    hub = HfApi()
    try:
        address = hub.create_repo(name, private=not public, exist_ok=True)
        repository = hub.model_info(name)
        if bool(repository.private) == public:
            raise InputError(
                f"{name} exists and is {'private' if public else 'public'}; "
                f"{'drop' if public else 'pass'} --public, change its visibility on the hub, or "
                "name another repository"
            )
        there = {file.rfilename for file in repository.siblings or ()}
        if not _card_is_replaceable(hub, name, repository.sha, there):
            log.warning("keeping the %s of %s, which was edited; check its figures", _CARD, name)
            del files[_CARD]
        hub.create_commit(
            name,
            [CommitOperationAdd(path, content) for path, content in files.items()],
            commit_message="Upload a drafter from asyncdflash",
            parent_commit=repository.sha,
        )
    except Error:
        raise
    except Exception as error:  # The library passes on its HTTP client's and its uploader's.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise InputError(
                f"the hub does not let you write to {name}. Check the owner, and run "
                "`hf auth login` or set HF_TOKEN, with a token that may write"
            ) from None
        raise RunError(
            f"cannot upload to {name} ({first_line(error)}); run the same command again"
        ) from None
    return str(address)


def _without_paths(folder: Path) -> dict[str, bytes]:
    """The config and the card. A target that is a local folder gets a placeholder in the card."""
    if files.is_foreign(folder / _CONFIG, files.is_drafter_config) or not (
        (folder / _CARD).is_file()
    ):
        raise InputError(f"{folder} is not a drafter with a card, as we write one; name its run")
    config, card = (
        orjson.loads((folder / _CONFIG).read_bytes()),
        (folder / _CARD).read_text("utf-8"),
    )
    ours, unedited = config["asyncdflash"], files.is_card(folder / _CARD)
    local = {key: ours.pop(key) for key in _STAND_INS if Path(ours.get(key, "")).is_absolute()}
    spellings = {
        spelling: prefix + _STAND_INS[key] + suffix
        for key, path in local.items()
        for prefix, text, suffix in (
            ("", path, ""),
            (f"target.{key}=", f"target.{key}={path}", ""),
            ("", f"./{Path(path).name}-merged", "-merged"),
        )
        for spelling in (text, quote(text))
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        card = card.replace(spelling, spellings[spelling])
    if unedited:
        card = files.with_checksum(card.rpartition("\n<!--")[0] or card)
    return {_CONFIG: orjson.dumps(config, option=orjson.OPT_INDENT_2), _CARD: card.encode()}


def _card_is_replaceable(hub: HfApi, name: str, commit: str | None, there: set[str]) -> bool:
    """Refuse a repository that holds another model. Return whether any card in it is ours."""
    with tempfile.TemporaryDirectory() as folder:
        for file in there & {_CONFIG, _CARD}:
            hub.hf_hub_download(name, file, revision=commit, local_dir=folder)
        weights = {
            file for file in there if "/" not in file and file.endswith((".safetensors", ".bin"))
        }
        ours = {_WEIGHTS} if _CONFIG in there else set()
        if weights - ours or files.is_foreign(Path(folder, _CONFIG), files.is_drafter_config):
            raise InputError(
                f"{name} holds a model that we did not upload; name another repository"
            )
        return not files.is_foreign(Path(folder, _CARD), files.is_card)
