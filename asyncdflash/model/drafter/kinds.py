"""The plain DFlash, and the one place that knows every kind of drafter."""

from dataclasses import dataclass
from typing import get_args

from asyncdflash.config.schema import KindName
from asyncdflash.model.drafter.dflash2 import DFlash2
from asyncdflash.model.drafter.dspark import DSpark
from asyncdflash.model.drafter.kind import Kind
from asyncdflash.model.drafter.lilicorr import LiLiCorr


@dataclass(frozen=True)
class DFlash(Kind):
    """The kind that adds nothing to the backbone."""

    name, title, architecture = "dflash", "DFlash", "DFlashDraftModel"


def kind_named(name: KindName) -> type[Kind]:
    """The class for a value of `drafter.kind`."""
    match name:
        case "dflash":
            return DFlash
        case "dflash2":
            return DFlash2
        case "dspark":
            return DSpark
        case "lilicorr":
            return LiLiCorr


KINDS = {name: kind_named(name) for name in get_args(KindName)}
