"""This module joins requests and replies that are in separate rows, as the Batch API has them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from asyncdflash.data.read.fields import first_of
from asyncdflash.data.read.names import ASKING
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed

_IDS = ("custom_id", "request_id")


def with_halves_joined(
    rows: Iterable[Reading], refuse: Callable[[str, Malformed], None]
) -> Iterator[Reading]:
    """Yield the rows, with each request joined to the reply that has the same id.

    A half waits in memory for the other. Those that find none come last, in their order. A half
    whose id fits several others goes to `refuse`.
    """
    waiting: defaultdict[tuple[str, bool], list[Reading]] = defaultdict(list)
    for row in rows:
        name = first_of(row.fields, _IDS)
        if name in (None, "") or not (row.wrapped or row.failed):
            yield row
            continue
        parts = row.filled_parts()
        asks = not parts.keys().isdisjoint(ASKING)
        if asks == (row.reply is not None or row.failed or "answer" in parts):
            yield row
        elif not (others := waiting.pop((str(name), not asks), None)):
            waiting[str(name), asks].append(row)
        elif len(others) > 1:
            refuse(row.source, _ambiguous(name, others))
            waiting[str(name), not asks] = others
        else:
            yield _whole(*((row, others[0]) if asks else (others[0], row)))
    for halves in waiting.values():
        yield from halves


def _whole(request: Reading, result: Reading) -> Reading:
    request.fields = result.fields | request.fields
    request.reply, request.failed = result.reply, result.failed
    request.response_id = result.response_id
    request.notes |= result.notes
    return request


def _ambiguous(name: object, others: list[Reading]) -> Malformed:
    return Malformed(
        f"the id {name!r:.60} fits both {others[0].source} and {others[1].source}; list each "
        "batch's requests, results and errors before those of the next batch"
    )
