"""DFlash, the drafter of the paper: the backbone alone, with each slot drafted independently."""

from dataclasses import dataclass

from asyncdflash.model.drafter.kind import Kind


@dataclass(frozen=True)
class DFlash(Kind):
    """The kind that adds nothing to the backbone."""

    name, title, architecture = "dflash", "DFlash", "DFlashDraftModel"
