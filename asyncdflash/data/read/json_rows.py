"""This module reads JSONL, JSON arrays and series of indented objects, a row at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.data.read.messages import is_message
from asyncdflash.data.read.row import MAX_ROW_SIZE, Malformed, Row, too_deep, too_large, undecodable

_CHUNK = 2**16
_BLANK = " \t\n\ufeff\x1a\x1e"  # with the marks that joining or exporting files leaves behind
# Between rows there may be commas, comment lines, and the fence of a pasted code block.
GAP = re.compile(f"(?:[{_BLANK},]+|(?://|#|```).*)*+")


def json_rows(text: TextIO, head: str, name: str) -> Iterator[Row]:
    """Yield the rows of a JSON text. Its start, `head`, tells whether each line is a row."""
    if _is_jsonl(head):
        return line_rows(text, name, _parse, skipped=GAP)
    return _values(_Scanner(text, name))


def line_rows(
    text: TextIO, name: str, parse: Callable[[str], Any], skipped: re.Pattern[str] | None = None
) -> Iterator[Row]:
    """Yield a row for each line that is neither blank nor matched by `skipped`.

    A line over the size limit is never held in memory whole.
    """
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            yield Row(f"{name}, line {number}", too_large())
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif line.strip(_BLANK).strip() and not (skipped and skipped.fullmatch(line)):
            yield Row(f"{name}, line {number}", parse(line))


def _is_jsonl(head: str) -> bool:
    head = GAP.sub("", head, 1)
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        # Lines that are each a list of messages, or else one array of rows.
        value = _parse(first)
        return isinstance(value, list) and any(map(is_message, value))
    try:
        _, end = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return first.strip() != "{" and not rest.lstrip().startswith('"')
    return end <= len(first) and not first[end:].strip(_BLANK + ",")


def _parse(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        # Python's parser also takes NaN, as its json module writes, and tabs inside strings.
        return undecodable(line) or json.loads(line.strip(_BLANK + ","), strict=False)
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return _invalid(error)


def _invalid(error: ValueError) -> Malformed:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return Malformed(f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})")
    return Malformed(f"not valid JSON ({error})")


class _Scanner:
    """A scanner parses JSON values in turn, and holds little more text than the current one."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.text, self.name = text, name
        self.window, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(strict=False)

    def peek(self) -> str:
        """Skip any gap and return the next character, or an empty string at the end."""
        while True:
            gap = GAP.match(self.window, self.at)
            assert gap
            if gap.end() - self.at > MAX_ROW_SIZE:
                raise self.fatal(too_large())
            # A comment, or its opening mark, may go on past the window.
            if gap.end() + 3 < len(self.window) or not self._read():
                self.move(gap.end())
                return self.window[self.at : self.at + 1]

    def move(self, to: int) -> None:
        """Advance to a position in the window, and count the lines on the way."""
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def row(self) -> Row:
        """Parse the value at the current position, reading more text until it is whole."""
        while True:
            try:
                value, end = self.decoder.raw_decode(self.window, self.at)
                break
            except RecursionError:
                raise self.fatal(too_deep()) from None
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self.window) - 16 or "Unterminated" in error.msg
                if cut_short and len(self.window) - self.at > MAX_ROW_SIZE:
                    raise self.fatal(too_large()) from None
                if not (cut_short and self._read()):
                    self.move(error.pos)
                    raise self.fatal(_invalid(error)) from None
            except ValueError as error:
                raise self.fatal(_invalid(error)) from None
        source, text = f"{self.name}, line {self.line}", self.window[self.at : end]
        self.move(end)
        return Row(source, undecodable(text) or value)

    def fatal(self, problem: Malformed) -> InputError:
        """Return the error for a problem that hides where the next row starts."""
        return InputError(
            f"{self.name}, line {self.line}: {problem}. The next row cannot be found after this, "
            "so it cannot be skipped; correct the file"
        )

    def _read(self) -> bool:
        more = self.text.read(max(_CHUNK, len(self.window) - self.at))
        if more:
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)


def _values(scanner: _Scanner) -> Iterator[Row]:
    """Yield each top-level value, or each item of an array. An array of messages is one row."""
    while character := scanner.peek():
        if character != "[":
            yield scanner.row()
            continue
        scanner.move(scanner.at + 1)
        items = _items(scanner)
        if (first := next(items, None)) is None:
            continue
        if is_message(first.value):
            messages, size = [first.value], 0
            for item in items:
                messages.append(item.value)
                size += len(str(item.value))
                if size > MAX_ROW_SIZE:
                    raise scanner.fatal(too_large())
            yield Row(first.source, messages)
        else:
            yield first
            yield from items


def _items(scanner: _Scanner) -> Iterator[Row]:
    number, last_line = 0, 1
    while (character := scanner.peek()) != "]":
        if not character:
            raise scanner.fatal(Malformed("the file ends before the array's closing ]"))
        number += 1
        shares_line, last_line = scanner.line == last_line, scanner.line
        row = scanner.row()
        yield Row(f"{row.source}, item {number}", row.value) if shares_line else row
    scanner.move(scanner.at + 1)
