"""This module reads a row's switches: which turns not to learn, and whether the model thinks."""

from typing import Any

from asyncdflash.data.read.fields import Fields, as_json, fields_of, listed, nested
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed

_LEARN = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_LEARN_SPANS = ("train_detail", "training_detail")
_VERDICTS = ("label", "kto_tag")  # on the whole row, in unpaired preference data
_THINKING = ("reasoning", "thinking", "enable_thinking", "think")
_WORDS = {
    **dict.fromkeys(["on", "true", "enabled", "adaptive"], True),
    **dict.fromkeys(["off", "false", "disabled"], False),
}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
SWITCHES = (*_LEARN, *_LEARN_SPANS)


def is_off(fields: Fields, reading: Reading) -> bool:
    """Say whether a message or a content part is marked, even partly, as not to be learned."""
    off = [name for name in _LEARN if fields.get(name) in (0, "0", "0.0", "false", "False")]
    for name in _LEARN_SPANS:
        spans = [span for span in listed(fields.get(name)) if isinstance(span, dict)]
        off += [name] * any(is_off(span, reading) for span in spans)
    reading.spellings.update(off)
    return bool(off)


def is_rejected(reading: Reading) -> bool:
    """Say whether the row labels its last answer false. A number is a class, and no verdict."""
    for name in _VERDICTS:
        if name in reading.fields and str(reading.fields[name]).lower() == "false":
            reading.take(name)
            return True
    return False


def template_options(reading: Reading) -> dict[str, Any]:
    """Return the variables that a server would give the chat template for this request."""
    fields = reading.fields
    options: dict[str, Any] = {}
    for name in _THINKING:
        if name in fields and (found := _thinking(fields[name])) is not None:
            reading.take(name)
            reading.spellings.add("a thinking switch")
            options |= found
    if fields.get("reasoning_effort") in _EFFORTS:
        options["reasoning_effort"] = reading.take("reasoning_effort")
    if fields.get("chat_template_kwargs"):
        given = nested(reading.take("chat_template_kwargs"))
        if not isinstance(given, dict):
            raise Malformed(f"chat_template_kwargs should be an object, not {given!r:.60}")
        options |= {name: value for name, value in given.items() if value is not None}
        as_json(options)
    return options


def _thinking(value: Any) -> dict[str, Any] | None:
    """Return the options that a switch stands for, or None if the value is reasoning itself."""
    inner = nested(value)
    if isinstance(inner, dict):
        settings = fields_of(inner)
        if settings.keys() - {"effort", "summary", "type", "enabled", "budget_tokens", "display"}:
            return None
        words = (settings.get(name) for name in ("effort", "type", "enabled"))
        return next(filter(None, map(_thinking, words)), {})
    word = str(value).strip().lower()
    if word in _WORDS:
        # Templates know the switch by one name or the other.
        return dict.fromkeys(("enable_thinking", "thinking"), _WORDS[word])
    return {"reasoning_effort": word} if word in _EFFORTS else None
