"""This module tells how a log's requests were served, and where a run's settings differ."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.reader import first_rows

_SAMPLE = 1000  # rows from the start of each source
_PERCENTILES = {"median": 50, "p90": 90, "max": 100}


@dataclass(frozen=True)
class Traffic:
    """This sums up a sample of the logged requests in some data."""

    requests: int
    temperature: float | None  # the most common among the requests that state one
    at_temperature: int  # how many have it
    answer_tokens: dict[str, int]  # percentiles of the answers' lengths; empty with no answers

    def __str__(self) -> str:
        heat = f"{self.at_temperature:,} at temperature {self.temperature or 0:g}"
        line = f"logged requests: {self.requests:,} sampled, "
        line += heat if self.at_temperature else "none with a temperature"
        lengths = ", ".join(f"{name} {value:,}" for name, value in self.answer_tokens.items())
        return f"{line}; their answers in tokens: {lengths}" if lengths else line


def traffic_of(data: DataConfig, tokenizer: Any) -> Traffic | None:
    """Sample the start of each source. Return None if no row there is a logged request."""
    temperatures: list[float | None] = []
    lengths: list[float] = []
    for path in dict.fromkeys(data.paths):
        for one in first_rows(data, path, _SAMPLE):
            if one.served is not None:
                temperatures.append(_number(one.served["temperature"]))
                lengths.append(_number(one.served["length"]) or _length(one, tokenizer))
    if not temperatures:
        return None
    stated = Counter(one for one in temperatures if one is not None)
    usual = max(stated, key=stated.__getitem__, default=None)
    lengths = [length for length in lengths if length]
    spread = {
        name: int(np.percentile(lengths, share, method="nearest"))
        for name, share in (_PERCENTILES.items() if lengths else ())
    }
    return Traffic(len(temperatures), usual, max(stated.values(), default=0), spread)


def differences(config: Config, tokenizer: Any) -> list[str]:
    """Return a sentence for each of a run's settings that its data's log speaks against."""
    if not (traffic := traffic_of(config.data, tokenizer)):
        return []
    found, logged, ours = [], traffic.temperature, config.serve.temperature
    if logged is not None and logged != ours:
        found.append(
            f"{traffic.at_temperature:,} of {traffic.requests:,} sampled requests in the log have "
            f"the temperature {logged:g}, and serve.temperature is {ours:g}; to train for what you "
            f"serve, --set serve.temperature={logged:g}"
        )
    long, most = traffic.answer_tokens.get("p90", 0), config.generate.max_new_tokens
    if config.data.rewrites and long > most:
        found.append(
            f"a tenth of the log's answers have {long:,} tokens or more, and the target's are cut "
            f"at {most:,}; to learn their ends, --set generate.max_new_tokens={long}"
        )
    return found


def _number(value: Any) -> float | None:
    """Read a number that a table may hold as text."""
    return float(value) if re.fullmatch(r"\d{1,9}(\.\d+)?", str(value)) else None


def _length(conversation: Conversation, tokenizer: Any) -> int:
    """Count the tokens of the reply, for a log that does not."""
    reply = conversation.messages[-1]
    calls = [call["function"]["arguments"] for call in reply.get("tool_calls", ())]
    text = "".join([reply.get("reasoning_content", ""), reply["content"], *calls])
    answered = reply["role"] == "assistant"
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) if answered else 0
