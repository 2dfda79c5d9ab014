"""The answers of a long chat at linear cost, as runs that each share one prompt text.

Rendering the whole history for every answer costs the square of the chat's length. So an answer
is rendered after only the chat's opening and the turns since the previous answer, and the pieces
are put end to end. One rendering of the whole history then checks the run, and if it differs, the
template is not one whose turns can be pieced together.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from asyncdflash.data.chat.dialect import Dialect, Tools
from asyncdflash.data.chat.turns import render_turn
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.row import Malformed

_SHORTEST = 4  # a shorter run saves nothing
# Runs grow, so that the checks add up to a linear cost, and little is wasted past max_length.
_FIRST, _GROWTH = 8, 3


class Answer(NamedTuple):
    """One answer of a run."""

    start: int  # its prompt is the run's text up to here
    text: str
    closed: bool
    notes: set[Reason]


class Run(NamedTuple):
    """Answers of which each is in the prompts of the later ones, as it was written."""

    text: str  # the last one's prompt
    answers: list[Answer]


def runs(
    messages: list[Message], indices: list[int], tools: Tools, dialect: Dialect
) -> Iterator[Run]:
    """The answers at `indices`, in order."""
    done, opening, piecing = 0, None, True
    while done < len(indices):
        notes: set[Reason] = set()
        turn = render_turn(
            messages[: indices[done]], messages[indices[done]], tools, dialect, notes
        )
        run = Run(turn.prompt, [Answer(len(turn.prompt), turn.answer, turn.closed, notes)])
        opening = opening or _Opening(messages[: indices[0]], turn.prompt)
        ahead = indices[done : done + max(_FIRST, _GROWTH * done)]
        if piecing and len(ahead) >= _SHORTEST:
            longer = _pieced(run, opening, messages, ahead, tools, dialect)
            if (count := len(longer.answers)) > 1:
                piecing = longer.text == _prompt(messages[: ahead[count - 1]], tools, dialect)
                run = longer if piecing else run
        done += len(run.answers)
        yield run


class _Opening(NamedTuple):
    messages: list[Message]
    prompt: str


def _pieced(
    run: Run,
    opening: _Opening,
    messages: list[Message],
    indices: list[int],
    tools: Tools,
    dialect: Dialect,
) -> Run:
    """`run` with the following answers, until the template rewrites one."""
    pieces, answers = [run.text], [*run.answers]
    with suppress(Malformed):  # If the whole history is refused as well, that is the error to give.
        for previous, index in pairwise(indices):
            history, notes = opening.messages + messages[previous:index], set[Reason]()
            prompt = dialect.render(history, tools, prompt=True)
            if not prompt.startswith(opening.prompt + answers[-1].text):
                break
            turn = render_turn(history, messages[index], tools, dialect, notes, prompt)
            pieces.append(prompt[len(opening.prompt) :])
            start = answers[-1].start + len(pieces[-1])
            answers.append(Answer(start, turn.answer, turn.closed, notes))
    return Run("".join(pieces), answers)


def _prompt(history: list[Message], tools: Tools, dialect: Dialect) -> str | None:
    try:
        return dialect.render(history, tools, prompt=True)
    except Malformed:
        return None
