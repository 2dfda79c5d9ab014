"""This module tells which conversations share a prompt, so that copies are held out together.

A conversation's prompt is its first user turn. Later turns of a logged chat repeat that turn, so
they count as copies, and a shared system prompt counts for nothing.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.read.conversation import Conversation
from asyncdflash.errors import InputError
from asyncdflash.files import write_atomically

FORMAT = 1  # of a list's file. Runs store keys, so the way that one is made must not change
_HEADING = b"asyncdflash-prompts "
KEY = np.dtype("<u8")
Keys = NDArray[np.uint64]
USUAL_HOLDOUT = 16  # prompts
_MOST_SOURCES = 4  # a mix holds out the usual number for each source, up to this many
# A gain of 3% shows half of the time with the first, and four times in five with the second.
_FOR_A_VERDICT, _FOR_A_SURE_VERDICT = 96, 256
NO_KEYS: Keys = np.empty(0, KEY)


def prompt_key(conversation: Conversation) -> int:
    """Return a 64-bit hash of the prompt's letters and digits, whatever their case."""
    text, messages = conversation.text, conversation.messages
    if text is None:
        asked = next((one for one in messages if one["role"] == "user"), None)
        text = asked["content"] if asked else "".join(one["content"] for one in messages)
    return text_key(text)


def text_key(text: str) -> int:
    """Return the key of a prompt that is this text."""
    letters = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())
    return int.from_bytes(hashlib.blake2b(letters.encode(), digest_size=8).digest())


def usual_holdout(distinct: int, warm: bool, sources: int = 1) -> int:
    """Return how many of so many prompts a run holds out. A warm start must show a small gain."""
    if warm:
        return max(min(_FOR_A_VERDICT, distinct // 5), min(_FOR_A_SURE_VERDICT, distinct // 10))
    return min(USUAL_HOLDOUT * min(sources, _MOST_SOURCES), distinct // 10)


def choose_held_out(keys: Keys, count: int, learned: Keys = NO_KEYS) -> Keys:
    """Choose `count` distinct prompts to hold out: a fair draw, the same in any order of rows.

    The draw is by hash. A prompt that makes up much of the data comes late, since all its copies
    would be lost to training. Those that the drafter has `learned` already come last.
    """
    distinct, copies = np.unique(keys, return_counts=True)
    bulky = (10 * copies > len(keys)) & (copies > 2 * np.median(copies))
    return distinct[np.lexsort((bulky, np.isin(distinct, learned)))[:count]]


def choose_from_each(
    keys: Keys, entries: NDArray[np.uint32], shares: Sequence[float], count: int, learned: Keys
) -> Keys:
    """Hold out prompts from each source by its share, but never over half of a source's."""
    ranked = []
    for entry, share in enumerate(shares):
        own = keys[entries == entry]
        own = choose_held_out(own, len(own), learned) if share and len(own) else own[:0]
        most = min(len(own) // 2, count)
        met = np.isin(own[:most], learned)
        ranked += [(met[rank], rank / share, int(key)) for rank, key in enumerate(own[:most])]
    return np.array([*dict.fromkeys(key for *_, key in sorted(ranked))][:count], KEY)


def save_prompts(path: Path, keys: Keys, mode: int) -> None:
    """Write the list of the prompts that a drafter has learned from."""
    heading = b"%b%d\n" % (_HEADING, FORMAT)
    write_atomically(path, [heading, np.unique(keys).astype(KEY).tobytes()], mode)


def load_prompts(path: Path) -> Keys | None:
    """Read the list at `path`, or return None if there is none of ours."""
    try:
        heading, _, keys = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if not heading.startswith(_HEADING):
        return None
    if heading != b"%b%d" % (_HEADING, FORMAT) or len(keys) % KEY.itemsize:
        raise InputError(f"{path} is damaged, or has a later format; upgrade asyncdflash")
    return np.frombuffer(keys, KEY)
