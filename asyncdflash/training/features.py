"""Features kept on disk, so that the target reads a conversation once and not once an epoch.

The system's file cache holds them in memory where there is room. Which conversations are kept
follows from the data and the budget, and each is computed alone. So a file that is missing or
damaged is simply made again, with the same bytes.
"""

import bisect
import hashlib
import logging
import re
import shutil
import threading
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.files import PRIVATE, create, restrict

log = logging.getLogger(__name__)

FORMAT = 1  # part of each file's name. A file is the raw tensor, then its CRC-32
_SUFFIX = ".features"
_OURS = re.compile(r"(partial-)?[0-9a-f]{32}\.features")

Tokens = NDArray[np.int32]
Compute = Callable[[Sequence[Tokens]], list[Tensor]]


class _Captured:
    """Decides which answers' features stay: the first ones in the data that the budget holds.

    The choice depends neither on the order in which batches end nor on how often one is run.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._kept: list[tuple[int, str, str, int]] = []  # place in the data, file and size
        self._owners: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by file
        self._first_refused: tuple[int, str] | None = None

    def wants(self, conversation: str) -> bool:
        """Whether this conversation comes early enough in the data that it may be kept."""
        return not self._first_refused or (len(conversation), conversation) < self._first_refused

    def add(self, conversation: str, file: str, size: int) -> tuple[bool, list[str]]:
        """Returns whether this conversation's features are the file's, and the files to delete."""
        place, unwanted = (len(conversation), conversation), []
        at = bisect.bisect_left(self._kept, place)
        if at < len(self._kept) and self._kept[at][:2] == place:
            unwanted += self._drop(at)
        self._kept.insert(at, (*place, file, size))
        bisect.insort(self._owners[file], place)
        self._room -= size
        while self._room < 0:
            self._first_refused = self._kept[-1][:2]
            unwanted += self._drop(-1)
        # Copies of a conversation share a file, and their batches round differently.
        return self._owners[file][:1] == [place], [one for one in unwanted if not self._owners[one]]

    def _drop(self, index: int) -> list[str]:
        length, conversation, file, size = self._kept.pop(index)
        self._owners[file].remove((length, conversation))
        self._room += size
        return [file]


class KeptFeatures:
    """The features of one run that are kept on disk."""

    def __init__(
        self,
        folder: Path,
        budget: int,
        spare: int,
        width: int,
        dtype: torch.dtype,
        maker: Callable[[], str],
        ahead: int = 0,
        mode: int = PRIVATE,
    ) -> None:
        """At most `budget` bytes, leaving `spare` free. `maker` names the weights and layers.

        `ahead` is how far past an anchor the target reads. `mode` is the files', since the data's
        text can be recovered from its features.
        """
        self._ahead, self._mode = ahead, mode
        self._folder, self._budget, self._spare = folder, budget, spare
        self._width, self._dtype, self._maker = width, dtype, maker
        self._chosen: set[str] = set()
        self._captured: _Captured | None = None
        self._capturing = threading.Lock()
        self._warned = False

    def widest(self, tokens: Tokens, supervised: NDArray[np.bool_]) -> Tokens:
        """The most of a conversation that the target reads, whichever anchors are drawn."""
        return tokens[: possible_anchors(supervised)[-1] + bool(self._ahead)]

    def capture(self, conversation: str, tokens: list[int], features: Tensor) -> None:
        """Keep what the target computed as it wrote an answer, which ends `tokens`."""
        context = np.array(tokens[: -1 if self._ahead else -2], np.int32)
        name, size = self._name(context), self._size(context)
        with self._capturing:
            captured = self._captured = self._captured or self._replay()
            if not captured.wants(conversation):
                return
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._ledger.touch(self._mode)
                with self._ledger.open("a") as ledger:
                    ledger.write(f"\n{name} {size} {conversation};")
                keep, unwanted = captured.add(conversation, name, size)
                self._delete(unwanted)
            except OSError as error:
                self._warn(f"cannot write to {self._folder} ({error.strerror})")
            else:
                if keep:
                    self._write(context, features[: len(context)])

    @property
    def _ledger(self) -> Path:
        """A line for each capture. It is named as the features are, and so goes when they do."""
        return self._folder / self._name(np.array([-1], np.int32))

    def _replay(self) -> _Captured:
        """Take up the captures of an earlier process. A kill may have torn one of its lines."""
        text = self._ledger.read_text(errors="replace") if self._ledger.exists() else ""
        lines = re.findall(rf"^([0-9a-f]+\{_SUFFIX}) (\d+) (.*);$", text, re.M)
        listed = {self._ledger.name, *(name for name, _, _ in lines)}
        self._delete(path.name for path in self._files() if path.name.startswith("partial-"))
        others = sum(path.stat().st_size for path in self._files() if path.name not in listed)
        captured, unwanted = _Captured(max(0, self._budget - others)), set()
        for name, size, conversation in lines:
            if captured.wants(conversation):
                unwanted.discard(name)
                unwanted.update(captured.add(conversation, name, int(size))[1])
        self._delete(unwanted)
        return captured

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def choose(self, contexts: Iterable[Tokens], only_captured: bool) -> int:
        """Keep the first widest contexts that fit, and delete all else. Returns how many."""
        room, count, present = self._budget, 0, {path.name for path in self._files()}
        for context in contexts if present or not only_captured else ():
            if (room := room - self._size(context)) < 0:
                break
            if (name := self._name(context)) in present or not only_captured:
                self._chosen.add(name)
                count += 1
        self._delete(present - self._chosen)
        for name in present & self._chosen:
            restrict(self._folder / name, self._mode)
        return count

    def features(self, samples: Sequence[Sample], compute: Compute) -> list[Tensor]:
        """The target's output for each sample, kept or computed. Any thread may call this."""
        found: dict[int, Tensor] = {}
        for index, sample in enumerate(samples):
            context = self.widest(sample.tokens, sample.supervised)
            if self._chosen and self._name(context) in self._chosen:
                if (whole := self._read(context)) is None:
                    (whole,) = compute([context])
                    self._write(context, whole)
                found[index] = whole[: len(sample.read(self._ahead))]
        if rest := [index for index in range(len(samples)) if index not in found]:
            read = [samples[index].read(self._ahead) for index in rest]
            found.update(zip(rest, compute(read), strict=True))
        return [found[index] for index in range(len(samples))]

    def discard(self) -> None:
        """Delete every file of ours, and the folder if that empties it."""
        with suppress(OSError):
            if (files := self._files()) or self._budget:
                self._delete(path.name for path in files)
                self._folder.rmdir()

    def _files(self) -> list[Path]:
        return [path for path in self._folder.glob("*") if _OURS.fullmatch(path.name)]

    def _size(self, context: Tokens) -> int:
        return len(context) * self._width * self._dtype.itemsize + 4

    def _name(self, context: Tokens) -> str:
        made_by = f"{FORMAT} {self._maker()} {self._dtype}".encode()
        return hashlib.sha256(made_by + context.tobytes()).hexdigest()[:32] + _SUFFIX

    def _read(self, context: Tokens) -> Tensor | None:
        try:
            content = np.fromfile(self._folder / self._name(context), np.uint8)
        except OSError:
            return None
        if len(content) != self._size(context) or _checksum(content[:-4]) != content[-4:].tobytes():
            self._warn(f"a file in {self._folder} is damaged")
            return None
        return torch.from_numpy(content[:-4]).view(self._dtype).view(-1, self._width)

    def _write(self, context: Tokens, features: Tensor) -> None:
        partial = self._folder / f"partial-{uuid.uuid4().hex}{_SUFFIX}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < self._spare + self._size(context):
                self._warn(f"the room left in {self._folder} is needed for checkpoints")
                return
            content = features.to("cpu", self._dtype).contiguous().view(torch.uint8).numpy()
            with create(partial, self._mode) as file:
                file.write(content.data)
                file.write(_checksum(content))
            partial.rename(self._folder / self._name(context))
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            self._warn(f"cannot write to {self._folder} ({error.strerror})")

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s; computing features again, which is slower. See train.features_dir", reason
            )


def _checksum(content: NDArray[np.uint8]) -> bytes:
    return zlib.crc32(content.data).to_bytes(4, "little")
