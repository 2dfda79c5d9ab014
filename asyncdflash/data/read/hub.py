"""This module streams data sets from the Hugging Face hub, with the optional `datasets`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from asyncdflash.base.errors import InputError, RunError, first_line
from asyncdflash.data.read.row import Row, table_rows

_NAME = re.compile(r"(hf://(?:datasets/)?)?((\w[\w.-]*)/[\w.-]+)(?::([\w.-]+))?(?:@([\w.-]+))?")


@dataclass(frozen=True)
class HubSet:
    """This names one split of a data set on the hub."""

    name: str
    subset: str | None
    split: str | None

    @classmethod
    def named(cls, text: str) -> Self | None:
        """Parse `owner/name[:subset][@split]`. Return None if it is not such a name.

        If `owner` is a local folder, the text is taken for a mistyped path, unless it starts with
        `hf://`.
        """
        match = _NAME.fullmatch(text)
        if not match or (not match[1] and os.path.exists(match[3])):
            return None
        return cls(match[2], match[4], match[5])

    def __str__(self) -> str:
        return self.name

    def open(self) -> Iterator[Row]:
        """Return the rows. If there is no such data set, fail now and not at the first row."""
        try:
            import datasets
        except ImportError:
            raise InputError(
                f"the data {self.name!r} does not exist; if it is a hub data set, "
                "run: pip install 'asyncdflash[hub]'"
            ) from None
        try:
            splits = datasets.load_dataset(self.name, self.subset, streaming=True)
        except Exception as error:
            raise InputError(
                f"the data {self.name!r} is no local path, and the hub did not give it "
                f"({first_line(error)}); name a data set as owner/name[:subset][@split]"
            ) from error
        split = self.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(
                f"{self.name} has no split {split!r}; add one of "
                f"{', '.join(f'@{name}' for name in splits)} to its name"
            )
        # Decoding an image or audio column would fetch the URLs in it. With no declared
        # features there are no such columns.
        rows = splits[split]
        return self._rows(rows.decode(False) if rows.features else rows)

    def _rows(self, rows: Any) -> Iterator[Row]:
        try:
            yield from table_rows(self.name, rows)
        except Exception as error:
            raise RunError(f"reading {self.name} failed ({first_line(error)})") from error
