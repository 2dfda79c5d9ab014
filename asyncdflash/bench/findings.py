"""Draws conclusions from the measured figures. Each finding is a fault, and then its cure."""

from collections.abc import Sequence

from asyncdflash.bench.timing import Best, Timing
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.run.bench import Bench
from asyncdflash.run.figures import agreement

SAME_MODEL = 0.9  # the least share of greedy tokens on which two copies of a model agree
_PAYS = 1.05  # the least speed-up that is worth a drafter
_GOOD = 1.5  # the least acceptance length at which the drafter is not the one to blame
_OWN_COUNTS = "--per-request-spec-decode-metrics summary"


def share_alike(answers: Sequence[tuple[list[int], list[int]]]) -> float:
    """The share of greedy tokens on which two models agree, up to where each pair parts."""
    common = [agreement(*pair) for pair in answers]
    parted = sum(same < min(map(len, pair)) for same, pair in zip(common, answers, strict=True))
    return 1 - parted / (sum(common) + parted) if parted else 1.0


def about_counts(server: str, timings: Sequence[Timing], greedy: bool) -> list[str]:
    """Say whether the figures are those of a drafter, against a plain baseline, on our requests."""
    turns = [turn for timing in timings for turn in timing.turns]
    baseline = [turn for timing in timings for turn in timing.baseline]
    tallies = [turn.tally for turn in turns if turn.tally]
    findings = []
    for name, taken in ("server", turns), ("baseline", baseline):
        if count := sum(bool(turn.disturbed) for turn in taken):
            findings.append(
                f"The {name} had other traffic in {count} of {len(taken)} turns, so its speed is "
                "too low. Measure one server directly, while nobody else uses it."
            )
    if not tallies:
        findings.append(
            "The acceptance length is unknown, as the server has no counts of these requests "
            f"alone. Start it with {_OWN_COUNTS}."
        )
    elif not any(tally.rounds for tally in tallies):
        # An answer's first token and its last need no draft.
        if any(reply and reply.tokens > 2 for turn in turns for reply in turn.replies):
            findings.append(
                "The server is not drafting. Start it with the command in the drafter's model "
                "card, and look in its log for why it did not load the drafter."
            )
    elif server == LLAMA_CPP and all(turn.disturbed is None for turn in turns):
        findings.append(
            "The server does not give its acceptance by slot, so the best number of drafted tokens "
            "is unknown. Start it with --metrics."
        )
    if any(turn.tally and turn.tally.rounds for turn in baseline):
        findings.append(
            "The baseline is drafting too, so the speed-up is not over plain decoding. Start it "
            "with no drafter."
        )
    pairs = [
        (ours.ids, theirs.ids)
        for turn, plain in zip(timings[0].turns, timings[0].baseline, strict=False)
        for ours, theirs in zip(turn.replies, plain.replies, strict=True)
        if ours and theirs and ours.ids and theirs.ids
    ]
    if greedy and (share := share_alike(pairs)) < SAME_MODEL:
        findings.append(
            f"The baseline writes other answers: the two agree on only {share:.0%} of the tokens. "
            "Give both servers the same model, template and sampling settings."
        )
    return findings


def about_drafted(result: Bench, best: Best | None, most: int | None) -> list[str]:
    """Say if the server should draft another number of tokens. The drafter has at `most` these."""
    drafted = result.drafted_tokens
    if drafted and best and best.drafted != drafted:
        count, why = best.drafted, f"{best.drafted} should be about {best.gain:.2f} times as fast"
    elif drafted and most and drafted > most:
        count, why = most, f"the drafter was trained for {most} at most"
    else:
        return []
    setting = {
        VLLM: f'"num_speculative_tokens": {count} in --speculative-config',
        SGLANG: f"--speculative-num-draft-tokens {count + 1}",
        LLAMA_CPP: f"--spec-draft-n-max {count}",
    }
    return [
        f"The server drafts another number of tokens than is best: it drafts {drafted}, and {why}. "
        f"Start it with {setting[result.server]}, and measure again."
    ]


def about_gain(result: Bench, decoding_speedup: float | None) -> list[str]:
    """Say why a drafter that works does not make the server faster, at once or under load."""
    length, cost = result.acceptance_length, result.round_cost
    if not (length and cost and result.speedup and decoding_speedup) or result.other_traffic:
        return []
    if result.speedup >= _PAYS:
        if not (load := result.stops_paying_at):
            return []
        return [
            f"The drafter stops paying at concurrency {load}, where the server has no arithmetic "
            "to spare for verifying. Send that load to a server with no drafter, or run `bench` "
            f"with --concurrency {load} alone for the best number of drafted tokens there."
        ]
    if decoding_speedup >= _PAYS**2:
        return [
            f"The prompts take most of the time: decoding alone is {decoding_speedup:.2f} times as "
            "fast, and a drafter does nothing for a prompt. If real answers are longer, raise "
            "--max-new-tokens."
        ]
    # One slot gives a length of 2 at most, so less is asked of it.
    if length < (_GOOD - 0.2 if result.drafted_tokens == 1 else _GOOD):
        return [
            f"Too few drafted tokens are accepted: a round gives {length:.2f} tokens, and costs "
            f"{cost:.2f} plain steps. Mend any fault named here, or else train on more data."
        ]
    return [
        f"The drafter is good, and verifying costs too much here: a round gives {length:.2f} "
        f"tokens, and costs {cost:.2f} plain steps. Use fewer drafted tokens, a smaller drafter or "
        "a GPU with arithmetic to spare, or else serve with no drafter."
    ]
