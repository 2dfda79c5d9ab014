"""This module sums up what each entry of `data.paths` gives, for `data` and `train` to show."""

from typing import Any

import numpy as np

from asyncdflash.base.errors import printable
from asyncdflash.base.files import as_text
from asyncdflash.config import DataConfig
from asyncdflash.data.store.file import TokenStore


def by_source(data: DataConfig, store: TokenStore) -> dict[str, dict[str, Any]]:
    """Return each source's counts, its `share` of the supervised tokens, and any `weight`."""
    names, counts = data.entries, store.counts
    answered, unanswered = np.split(store.entries, [counts.conversations])
    of_sequences = store.entries[store.conversation]
    sums = {
        "conversations": np.bincount(answered, minlength=len(names)),
        "prompts_only": np.bincount(unanswered, minlength=len(names)),
        "tokens": np.bincount(of_sequences, store.lengths, len(names)),
        "supervised_tokens": np.bincount(of_sequences, store.supervised_counts(), len(names)),
    }
    return {
        name: {key: int(values[entry]) for key, values in sums.items()}
        | {
            "share": float(sums["supervised_tokens"][entry]) / max(counts.supervised_tokens, 1),
            "weight": data.shares and data.shares[entry],
        }
        for entry, name in enumerate(names)
    }


def source_lines(sources: dict[str, dict[str, Any]]) -> list[str]:
    """Return a line about each source, or no lines if there is only one."""
    lines = []
    for name, one in sources.items():
        line = (
            f"{name}: {one['conversations']:,} conversations, {one['supervised_tokens']:,} "
            f"supervised tokens ({one['share']:.0%})"
        )
        if one["prompts_only"]:
            line += f", {one['prompts_only']:,} prompts to answer"
        if one["weight"] is not None:
            line += f"; its weight is {one['weight']:.0%}"
            if one["weight"] and one["share"] and not one["prompts_only"]:
                line += f", so an epoch reads it {one['weight'] / one['share']:,.2f} times"
        lines.append(printable(as_text(line)))
    return lines if len(lines) > 1 else []
