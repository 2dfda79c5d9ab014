"""These names are defined in `conversation`."""

from asyncdflash.data.read.conversation import WRITTEN, with_ids, without_ids

__all__ = ["WRITTEN", "with_ids", "without_ids"]
