"""How a run's minutes are divided between writing answers and learning from them."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Self

from asyncdflash.plan.estimate import Answers, Estimator, Workload
from asyncdflash.plan.planner import Plan
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

# How often each token of an answer should be an anchor. Past that, a new answer teaches more.
_DRAWS, _FEWEST_EPOCHS = 1.25, 2
_WORKING_SHARE = 0.92  # of the time. The rest goes to loading, measuring and saving
_LEAST_LEARNING = 0.25  # of the time, for all that follows the answers
_WORTH_COMPILING = 120  # minutes on a CPU, where compiling takes two and saves a fourteenth
FEWEST_ANSWERS = 20  # so that two can be held out


@dataclass(frozen=True)
class Prices:
    """What a mean conversation is, and the seconds that it costs."""

    estimator: Estimator
    prompt: float  # tokens
    answer: float
    writing: float
    captured: bool  # whether its features are kept as it is written

    @classmethod
    def of(cls, estimator: Estimator, work: Workload) -> Self:
        """The prices that the devices' rates lead one to expect."""
        answer = float(work.store.supervised_counts().mean())
        prompt, many = float(work.store.lengths.mean()) - answer, 4096
        seconds = estimator.decoding_seconds(Answers(many, math.ceil(answer), prompt, 0))
        captured = bool(work.answers) and estimator.captures
        return cls(estimator, prompt, answer, seconds / many, captured)

    def measured(self, conversations: int, tokens: int, seconds: float) -> Self:
        """The prices once answering so many conversations has taken these tokens and seconds."""
        return replace(self, answer=max(2, tokens / conversations), writing=seconds / conversations)

    @property
    def epochs(self) -> float:
        """How many epochs a conversation is worth, while there are others to be had."""
        anchors = min(self.answer, self.estimator.plan.config.train.anchors)
        return max(_FEWEST_EPOCHS, _DRAWS * self.answer / anchors)

    @property
    def learning(self) -> float:
        """The seconds of one epoch on it."""
        keeps = self.estimator.plan.config.train.keep_features_gb
        computed = 0 if self.captured else 1 / self.epochs if keeps else 1
        return self.estimator.learning_seconds(self.prompt + self.answer, self.answer, computed)

    def more(self, seconds: float, done: int) -> int:
        """How many more conversations can be answered, and learned with those that are `done`."""
        learning = self.epochs * self.learning
        both = (_WORKING_SHARE * seconds - done * learning) / (self.writing + learning)
        # The time of learning is only an estimate, so some is set aside whatever that says.
        aside = _LEAST_LEARNING * 60 * (self.estimator.plan.config.train.minutes or 0)
        return int(max(0, min(both, (seconds - aside) / self.writing)))

    def affordable(self, seconds: float) -> float:
        """How many tokens training can go through in this time."""
        return _WORKING_SHARE * max(0, seconds) / self.learning * (self.prompt + self.answer)


def compiled_if_worth_it(plan: Plan) -> Plan:
    """The plan, but uncompiled if a CPU would spend more of its minutes on that than it saves."""
    config = plan.config
    if (
        plan.gpus
        or (config.train.minutes or math.inf) >= _WORTH_COMPILING
        or "enabled" in config.compile.model_fields_set
        or config.cache.require
        or config.cache.remote
        or not Cache(config.cache.folder).explain(plan.key_fields(), None)
    ):
        return plan
    log.info("the run is not compiled: it has no bundle, and is too short to gain by making one")
    return replace(plan, config=config.changed(compile={"enabled": False, "target": False}))
