"""This module renders a chat's answers as the texts that the model writes after their prompts.

A template's generation tags are not used. Few templates have them, and those that do mark how a
turn looks in the history, which is not always how it was generated.

Rendering the whole history for every answer costs the square of the chat's length. So an answer
is rendered after only the chat's opening and the turns since the previous answer, and the pieces
are put end to end. One rendering of the whole history then checks the chain. If the two differ,
this template's turns cannot be pieced together, and each later answer is rendered in full.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from asyncdflash.data.chat.dialect import MARK, Dialect, Tools, shared_length
from asyncdflash.data.read.conversation import (
    CLOSE,
    OPEN,
    WRITTEN,
    Message,
    is_learned,
    reasoning_end,
)
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.row import Malformed

# Stand-ins for tags that an answer only mentions, which a template would take for its reasoning.
_DISGUISES = {OPEN: f"({MARK}(", CLOSE: f"){MARK})"}

_SHORTEST = 4  # a shorter chain saves nothing
# Chains grow, so that the checks add up to a linear cost, and little is wasted past max_length.
_FIRST, _GROWTH = 8, 3


class Turn(NamedTuple):
    """A turn holds one answer as the text that the model writes after its prompt."""

    start: int  # the length of its prompt, in characters
    text: str
    closed: bool  # it ends with the usual end-of-turn token
    notes: set[Reason]
    ids: list[int] | None = None  # what the target wrote, where that is known


class Chain(NamedTuple):
    """A chain holds answers of which each appears unchanged in the prompts of the later ones."""

    text: str  # the last answer's prompt; each earlier prompt is a prefix of it
    answers: list[Turn]


def learnable(messages: list[Message], notes: set[Reason]) -> list[int]:
    """Return the indices of the answers to learn, and note why any others are left out."""
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    chosen = [i for i in answers if i and is_learned(messages[i]) and _says(messages[i])]
    if len(chosen) < len(answers):
        notes.add(Reason.UNLEARNED_TURN)
    if answers and not any(map(is_learned, messages)):
        notes.add(Reason.UNWANTED)
    if answers and answers[-1] < len(messages) - 1:
        notes.add(Reason.LAST_TURNS)
    return chosen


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


def render_turn(prompt: str, chat: list[Message], tools: Tools, dialect: Dialect) -> Turn:
    """Render the answer that ends `chat`. `prompt` is the rendering of the messages before it."""
    *history, message = chat
    end = reasoning_end(message)
    thought, text = message["content"][:end], message["content"][end:]
    for tag, disguise in _DISGUISES.items():
        text = text.replace(tag, disguise)
    turn = _turn(prompt, history, message | {"content": thought + text}, tools, dialect)
    for tag, disguise in _DISGUISES.items():
        turn = turn._replace(text=turn.text.replace(disguise, tag))
    if WRITTEN in message:  # Nothing that rendering loses is lost from the ids.
        notes = turn.notes & {Reason.UNFINISHED}
        return turn._replace(ids=message[WRITTEN]["ids"], notes=notes)
    return turn


def _turn(
    prompt: str, history: list[Message], message: Message, tools: Tools, dialect: Dialect
) -> Turn:
    notes: set[Reason] = set()
    whole = dialect.render([*history, message], tools)
    tail = prompt[-32:].rstrip()
    thinking = tail.endswith(OPEN)
    # A prompt that opens and closes the reasoning itself leaves the model no room for any.
    reasoning, around = message.get("reasoning_content"), dialect.around_reasoning
    if around:
        no_room = reasoning and tail.endswith(around[1].strip())
    else:
        no_room = (CLOSE in message["content"] and tail.endswith(CLOSE)) or (
            reasoning
            and not thinking
            and not whole.startswith(prompt)
            and whole.startswith(dialect.render(history, tools))
        )
    if no_room:
        notes.add(Reason.REASONING_OFF)
        message = _without_reasoning(message)
        whole = dialect.render([*history, message], tools)
    if whole.startswith(prompt):
        answer = whole[len(prompt) :]
    else:
        answer = _own_part(whole, history, tools, dialect)
    unfinished = message.get("finish_reason") == "length"
    if around and reasoning and not no_room and reasoning.strip() not in answer:
        opener = "" if tail.endswith(around[0].strip()) else around[0]
        answer = opener + reasoning.strip() + around[1] + answer
    answer = _with_reasoning(answer, message, thinking, unfinished)
    ending, content = dialect.ending, message["content"]
    if CLOSE in answer and not (reasoning or CLOSE in content):
        if dialect.adds_empty_thought and dialect.options.get("thinking") is False:
            answer = answer.removeprefix(dialect.lead)
        elif dialect.adds_empty_thought or dialect.has_thinking_switch:
            notes.add(Reason.EMPTY_THOUGHT)
    if not (message.get("tool_calls") or CLOSE in content or OPEN in content) and (
        content.strip() not in answer and not message.get("reasoning_content")
    ):
        # The template edits answers, as Gemma's strips its thought channel. The model did not.
        answer = dialect.lead + content + ("" if ending.missing else ending.generated)
    if message.get("tool_calls") and content.rpartition(CLOSE)[2].strip() not in answer:
        notes.add(Reason.TEXT_BESIDE_CALL)
    if unfinished:
        notes.add(Reason.UNFINISHED)
        answer = _cut_off(answer, message, dialect)
    else:
        answer = answer.removesuffix(ending.trailer)
        if ending.missing:
            answer += dialect.end_of_call if message.get("tool_calls") else ending.generated
    closed = not (unfinished or ending.missing) and answer.endswith(ending.generated)
    return Turn(len(prompt), answer, closed, notes)


def _without_reasoning(message: Message) -> Message:
    """Return an answer less its reasoning, whether that is in a field or in the text."""
    plain = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
    _, closed, rest = message["content"].partition(CLOSE)
    return plain | {"content": rest.lstrip("\n")} if closed else plain


def _says(message: Message) -> bool:
    others = ("tool_calls", "reasoning_content", WRITTEN)
    return bool(message["content"].strip()) or any(map(message.get, others))


def _own_part(whole: str, history: list[Message], tools: Tools, dialect: Dialect) -> str:
    """Return the last turn's text, where the whole chat's text does not begin with its prompt."""
    marked = dialect.render([*history, {"role": "assistant", "content": MARK}], tools)
    before, found, _ = marked.rpartition(MARK)
    if not found:
        raise Malformed("the target's chat template leaves this answer out")
    return whole[shared_length(before.removesuffix(dialect.lead), whole) :]


def _with_reasoning(answer: str, message: Message, thinking: bool, unfinished: bool) -> str:
    """Put back reasoning that the template strips; `thinking` if the prompt has opened it."""
    content, reasoning = message["content"], message.get("reasoning_content")
    thought, closed, rest = content.partition(CLOSE)
    if closed and CLOSE not in answer:
        answer = thought + CLOSE + rest[: len(rest) - len(rest.lstrip())] + answer.lstrip()
    elif reasoning and reasoning.strip() not in answer:
        answer = f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{answer}"
    if not thinking:
        return answer
    if unfinished and not closed and not reasoning:
        answer = content  # it was cut off while still reasoning
    elif CLOSE not in answer:
        return f"\n{CLOSE}\n\n{answer}"
    return answer.removeprefix(OPEN).lstrip("\n") if answer.startswith(OPEN) else answer


def _cut_off(answer: str, message: Message, dialect: Dialect) -> str:
    """End an unfinished answer at the last thing that the model wrote, with no closing tokens."""
    answer = answer.removesuffix(dialect.ending.trailer).removesuffix(dialect.ending.generated)
    last = message["content"].strip() or message.get("reasoning_content", "").strip()
    if message["content"].strip() or message.get("tool_calls") or last not in answer:
        return answer
    return answer[: answer.rindex(last) + len(last)]
