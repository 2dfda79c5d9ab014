"""This module records how release 0.1.0 read data, for the runs and files that it left.

That release misread some rows. Work that it began goes on under its defaults, and what it stored
is trusted only for data that has no such row.
"""

from asyncdflash.config import DataConfig
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.reading import Reading

# The columns, roles, parts and switches that it understood as they are understood now.
_SPELLINGS = {
    *("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "history"),
    *("instruction", "prompt", "question", "problem", "query", "turns", "user", "human"),
    *("input", "context", "inputs", "output", "completion", "response", "answer", "solution"),
    *("chosen", "assistant", "outputs", "target", "targets", "text", "content", "tools"),
    *("system", "system_prompt", "system_message", "reasoning_content", "reasoning", "thinking"),
    *("functions", "developer", "prompter", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    *("function_call", "tool_call", "tool", "function", "observation", "ipython", "weight"),
    *("function_response", "tool_response", "text part", "input_text part", "output_text part"),
    *("refusal part", "thinking part", "reasoning part", "tool_use part", "tool_result part"),
}
# A row with one of these notes is handled differently since that release.
_CORRECTIONS = {
    *(Reason.FAILED, Reason.NO_HISTORY, Reason.JOINED, Reason.NULLS, Reason.PARTLY_OFF),
    *(Reason.HOSTED, Reason.LONE_ANSWER, Reason.TAG_AS_TEXT),
}


def with_first_defaults(data: DataConfig) -> DataConfig:
    """Return the settings under which the same rows are learned as in release 0.1.0."""
    return data.model_copy(update={"answer_last": False, "learn_once": False})


def was_misread(reading: Reading) -> bool:
    """Say whether release 0.1.0 may have read this row in another way."""
    known = reading.spellings - {*reading.columns.values()} <= _SPELLINGS
    return reading.wrapped or not known or not reading.notes.isdisjoint(_CORRECTIONS)
