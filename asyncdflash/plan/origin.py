"""The drafter that a run starts from: `drafter.init`, looked up from configs and cards alone."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import metadata_load
from pydantic import Field, InstanceOf

from asyncdflash.config import Config, TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.files import expanded
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.folder import Saved, find_drafter, load_drafter
from asyncdflash.model.drafter.published import download, hub_entry, published_for
from asyncdflash.model.target.source import Source, locate
from asyncdflash.model.target.spec import TargetSpec


@dataclass(frozen=True)
class Origin:
    """A run records this, so that it can be resumed when the drafter itself has gone."""

    source: str  # an absolute folder, or a hub name with `@` and a commit
    config: dict[str, Any]  # its config.json, as we would write it
    # The `name`, `revision` and `licence` of the published drafter that it is or descends from.
    credit: dict[str, str | None] | None = None
    automatic: bool = False  # whether we chose it, so that the run may do without it

    def load(self) -> Saved:
        """Read its weights, which are downloaded if need be."""
        name = str(download(self.source, anonymous=True)) if self.automatic else self.source
        return load_drafter(name, adapt=True)


class Started(Config):
    """A config whose `drafter.init` has been settled: it is the origin's source, or `none`."""

    origin: InstanceOf[Origin] | None = Field(exclude=True)
    about_origin: str = Field(exclude=True)  # what to tell the user, if anything


def starting_from(config: Config, origin: Origin | None, about: str = "") -> Started:
    """The config with this origin, whatever its `drafter.init` says."""
    config = config.changed(drafter={"init": origin.source if origin else "none"})
    tables = {name: getattr(config, name) for name in Config.model_fields}
    return Started(**tables, origin=origin, about_origin=about)


def afresh(config: Config, why: str) -> Started:
    """The config of a run that was to start from a published drafter, and now does not."""
    return starting_from(config, None, f"the drafter starts from fresh weights, as {why}")


def started(config: Config, target: TargetSpec) -> Started:
    """Settle `drafter.init`. Only a drafter that the user has named must be there."""
    if isinstance(config, Started):
        return config
    name, automatic = config.drafter.init, config.drafter.init == "auto"
    if name == "none":
        return starting_from(config, None)
    if automatic:
        shape = target.model_type.removesuffix("_text"), target.layers, target.hidden_size
        if not (name := published_for(_names_of(config.target), shape) or ""):
            return afresh(config, "no published one is known for this target")
    try:
        origin = _look_up(name, automatic)
    except InputError as error:
        if not automatic:
            raise
        return afresh(config, f"{name} cannot be used: {error}")
    about = f"the drafter starts from {origin.source}"
    if origin.credit:
        about += f" (licence: {origin.credit['licence'] or 'not known'})"
    about += '; drafter.init = "none" would start from fresh weights' * automatic
    return starting_from(config, origin, about)


def _look_up(name: str, automatic: bool) -> Origin:
    local = not automatic and expanded(name).exists()
    place = name if local else str(download(name, automatic, weights=False))
    folder, spec, _ = find_drafter(place, adapt=True)
    if local:
        ours = orjson.loads((folder / "config.json").read_bytes()).get("asyncdflash", {})
        earlier = ours.get("descends_from")
        return Origin(str(folder.absolute()), to_json(spec), earlier and _credit(earlier))
    card, repository = getattr(hub_entry(name, automatic), "card_data", None), name.split("@")[0]
    licence = card and (card.get("license_name") or card.get("license"))
    credit = _credit({"name": repository, "revision": folder.name, "licence": licence})
    return Origin(f"{repository}@{folder.name}", to_json(spec), credit, automatic)


def _credit(given: dict[str, Any]) -> dict[str, str | None]:
    """Keep only plain names, since they are other people's text and go into a model card."""
    values = {key: str(given.get(key) or "") for key in ("name", "revision", "licence")}
    return {key: one if re.fullmatch(r"[\w./+-]+", one) else None for key, one in values.items()}


def _names_of(target: TargetConfig) -> list[str]:
    """The names that may tell which model the target was tuned from, the surest first."""
    if not target.model:
        return []
    found = locate(target)
    sources = [*dict.fromkeys((found.base, found.named))]
    return [name for one in sources for name in (*_bases_on_card(one), Path(one.name).name)]


def _bases_on_card(source: Source) -> list[str]:
    with suppress(Exception):  # A card is free text, and the run needs nothing else from it.
        if card := source.first_of("README.md"):
            bases = (metadata_load(card) or {})["base_model"]
            return [*map(str, bases)] if isinstance(bases, list) else [str(bases)]
    return []
