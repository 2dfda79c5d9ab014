"""This module renders a long chat's answers at linear cost, as chains that share one prompt text.

Rendering the whole history for every answer costs the square of the chat's length. So an answer
is rendered after only the chat's opening and the turns since the previous answer, and the pieces
are put end to end. One rendering of the whole history then checks the chain. If the two differ,
this template's turns cannot be pieced together, and each later answer is rendered in full.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from asyncdflash.data.chat.dialect import Dialect, Tools
from asyncdflash.data.chat.turns import Turn, render_turn
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.row import Malformed

_SHORTEST = 4  # a shorter chain saves nothing
# Chains grow, so that the checks add up to a linear cost, and little is wasted past max_length.
_FIRST, _GROWTH = 8, 3


class Chain(NamedTuple):
    """A chain holds answers of which each appears unchanged in the prompts of the later ones."""

    text: str  # the last answer's prompt; each earlier prompt is a prefix of it
    answers: list[Turn]


def chains(
    messages: list[Message], indices: list[int], tools: Tools, dialect: Dialect
) -> Iterator[Chain]:
    """Yield the answers at `indices` of `messages`, in order, grouped into chains."""

    def extended(chain: Chain, ahead: list[int], opening: str) -> Chain:
        """Add the answers after `ahead[0]` to its chain, until the template rewrites one."""
        pieces, answers = [chain.text], [*chain.answers]
        with suppress(Malformed):  # If the whole history is refused too, that is the error to give.
            for previous, index in pairwise(ahead):
                history = messages[: indices[0]] + messages[previous:index]
                prompt = dialect.render(history, tools, prompt=True)
                if not prompt.startswith(opening + answers[-1].text):
                    break
                turn = render_turn(prompt, [*history, messages[index]], tools, dialect)
                pieces.append(prompt[len(opening) :])
                answers.append(turn._replace(start=answers[-1].start + len(pieces[-1])))
        return Chain("".join(pieces), answers)

    done, opening, piecing = 0, "", True
    while ahead := indices[done : done + max(_FIRST, _GROWTH * done)]:
        prompt = dialect.render(messages[: ahead[0]], tools, prompt=True)
        chain = Chain(prompt, [render_turn(prompt, messages[: ahead[0] + 1], tools, dialect)])
        opening = opening if done else prompt  # the first answer's prompt
        if piecing and len(ahead) >= _SHORTEST:
            longer = extended(chain, ahead, opening)
            if (count := len(longer.answers)) > 1:
                whole = dialect.try_render(messages[: ahead[count - 1]], tools, prompt=True)
                piecing = longer.text == whole
                chain = longer if piecing else chain
        done += len(chain.answers)
        yield chain
