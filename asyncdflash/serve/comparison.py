"""Holds a server against the drafter's training, and names what differs, with its cure.

A finding may be stored and shown to others, so it quotes no prompt, path or address. This is the
only part of `bench` that imports torch.
"""

import logging
from collections.abc import Sequence

import orjson

from asyncdflash.config import Config, GenerateConfig, load_config
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.images import images_end
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.errors import InputError
from asyncdflash.generate.endpoint import is_on_hub
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.families import LLAMA_CPP
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.model.target.sampling import PENALTIES_OFF, generation_config, with_defaults
from asyncdflash.outputs.figures import NEW_TOKENS, agreement
from asyncdflash.outputs.folder import as_trained, run_of
from asyncdflash.outputs.metrics import read_entries, step_of
from asyncdflash.serve.lines import thinking_option
from asyncdflash.serve.server import Ask, Reply, Server, Tally
from asyncdflash.serve.timing import SAME_MODEL, share_alike
from asyncdflash.training.holdout import in_effect, read_kept

log = logging.getLogger(__name__)

_HELD_OUT, _COMPARED = 8, 32  # prompts
_PROBES, _PROBE_TOKENS = 4, 48
_MUCH_LESS = 2 / 3  # of the drafted tokens that are accepted in a round
_PLAIN = GenerateConfig.model_validate(PENALTIES_OFF)


class Trained:
    """What a drafter's config, its target's tokenizer and, if it lies in one, its run tell."""

    def __init__(self, drafter: str, asked: Config) -> None:
        folder, self.spec, _ = find_drafter(drafter)
        self.run = run = run_of(folder)
        self.config = as_trained(folder, asked)  # training's, but for what the command sets
        self.sampling = with_defaults(self.config.generate, generation_config(self.config.target))
        ours = orjson.loads((folder / "config.json").read_bytes()).get("asyncdflash", {})
        self.is_adapter = bool(ours.get("base"))

        own = as_trained(folder, Config(target=asked.target))
        tokenizer, modes = load_tokenizer(self.config.target), [own.data.thinking]
        if not run and own.data.thinking is None and Dialect(tokenizer, None).has_thinking_switch:
            modes += [True, False]  # It may have been trained with any of them.
        self.templates = [ChatTemplate(tokenizer, mode) for mode in modes]
        self.temperatures = (
            [own.generate.temperature] if ours else []
        )  # the held-out figure's first
        self.prompts: set[int] = set()  # the keys of those that it learned
        if run:
            self.temperatures.append(load_config(run.config).generate.temperature)
            if (learned := load_prompts(run.prompts)) is not None:
                self.prompts = {*learned.tolist()}

        kept = read_kept(run.holdout) if run else {}
        if any(map(images_end, kept.get("prompts", []))):  # A server takes no image as tokens.
            kept = {}
        temperature = kept.get("temperature", 0.0)
        self.held_out: list[list[int]] = kept.get("prompts", [])
        self.held_out_sampling = kept.get("sampling", {"temperature": temperature})
        # The target's plain greedy answers to the first few of those prompts.
        self.answers = kept.get("plain", [] if temperature else kept.get("answers", []))
        self.by_slot: list[float] = []  # the drafter's acceptance on them
        if run and (summary := run.finished()):
            for entry in read_entries(run.metrics):
                if "by_slot" in entry and step_of(entry) == summary.best_step:
                    self.by_slot = entry["by_slot"]
        if not self.answers:
            log.warning(
                "%s has no greedy answers to held-out prompts beside it, so `bench` cannot tell "
                "whether the server has the target's weights%s",
                drafter,
                "" if self.held_out else ", nor whether the traffic is like the training data",
            )


async def differences(
    server: Server, trained: Trained, asks: Sequence[Ask], tally: Tally
) -> list[str]:
    """A finding for each way in which serving `asks`, which gave `tally`, is unlike training.

    The `asks` are as a client sends them, so that the server's own defaults show.
    """
    options = trained.sampling
    most = min(NEW_TOKENS, options.max_new_tokens)
    held_out = [
        Ask("a held-out prompt of the run", {"prompt": prompt, "max_tokens": most}).sampled(_PLAIN)
        for prompt in trained.held_out[:_HELD_OUT]
    ]
    control = await server.take_turn(held_out if trained.answers else [], 1)
    unrepeatable, sampling = await _sampling(server, trained, asks[:_PROBES])
    if not unrepeatable and (other := _other_model(server, trained, control.replies)):
        return other + sampling  # Another model explains any other difference.
    findings = await _template(server, trained, asks[:_COMPARED]) + sampling
    if in_effect(options) != in_effect(_PLAIN) or not trained.answers:
        control = await server.take_turn([ask.sampled(options) for ask in held_out], 1)
    if findings or not (tally.length and control.tally and (here := control.tally.length)):
        return findings
    drafted = len(control.tally.by_slot)
    recorded = 1 + sum(trained.by_slot[:drafted])
    same = trained.held_out_sampling == in_effect(options)
    if same and here - 1 < _MUCH_LESS * (recorded - 1):
        findings.append(
            f"The server accepts less than training measured: {here:.2f} against {recorded:.2f} "
            "on the run's held-out prompts. Start it with the model card's command, and check "
            "that it loads this drafter and not an older one."
        )
    if len(asks) >= _PROBES and tally.length - 1 < _MUCH_LESS * (here - 1):
        findings.append(
            f"The traffic is unlike the training data: the acceptance length is {tally.length:.2f} "
            f"on these prompts, and {here:.2f} on the run's held-out ones in the same server. "
            "Refresh it on prompts like these, with `train --from`."
        )
    return findings


def _other_model(server: Server, trained: Trained, replies: Sequence[Reply | None]) -> list[str]:
    pairs = [(a, r.ids) for a, r in zip(trained.answers, replies, strict=False) if r and r.ids]
    served, target = str(server.card.get("root") or server.model), trained.config.target.model
    size = (server.card.get("meta") or {}).get("n_vocab", trained.spec.vocab_size)
    if pairs:
        if (share := share_alike(pairs)) >= SAME_MODEL:
            return []
        sign = f"it agrees with the target's greedy answers on only {share:.0%} of the tokens"
    elif size != trained.spec.vocab_size:
        sign = f"it has {size:,} tokens, and the target has {trained.spec.vocab_size:,}"
    elif is_on_hub(served) and is_on_hub(target) and _name(target) not in _name(served):
        sign = "its name is not the target's"
    else:
        return []
    return [
        f"The server serves another model, or a coarse quantisation: {sign}. Serve the target that "
        "the model card names, or train a drafter for this model."
    ]


def _name(model: str) -> str:
    return model.rpartition("/")[2].casefold()


async def _template(server: Server, trained: Trained, asks: Sequence[Ask]) -> list[str]:
    """Compare the prompts that the server builds with those that training would have built."""
    asks = [ask for ask in asks if all(type(m["content"]) is str for m in ask.fields["messages"])]
    turn = await server.take_turn([ask.but(max_tokens=1) for ask in asks], 1)
    pairs = [(ask, r) for ask, r in zip(asks, turn.replies, strict=True) if r and r.prompt]
    unlike = min(([p for p in pairs if _differs(t, *p)] for t in trained.templates), key=len)
    if not unlike:
        return []
    template, count = trained.templates[0], f"{len(unlike):,} of {len(pairs):,} prompts differ"
    log.info("%s: %s", unlike[0][0].source, _differs(template, *unlike[0]))
    if template.dialect.has_thinking_switch:
        for mode in (True, False):
            other = ChatTemplate(template.tokenizer, mode)
            if not any(_differs(other, *pair) for pair in unlike):
                flag = thinking_option(server.name, not mode)
                return [
                    f"The server's thinking switch is {'on' if mode else 'off'}, unlike "
                    f"training's: {count}. Start it with {flag}, or train with "
                    f"data.thinking = {str(mode).lower()}."
                ]
    flag = "--chat-template-file" if server.name == LLAMA_CPP else "--chat-template"
    return [
        f"The server's chat template gives other prompts than were trained on: {count}. Start it "
        f"with {flag} and the target's own template, or train with the server's."
    ]


def _differs(template: ChatTemplate, ask: Ask, reply: Reply) -> str | None:
    """Say where the server's prompt parts from this template's, if it does."""
    parts = map(ask.fields.get, ("messages", "tools", "chat_template_kwargs"))
    try:
        tokens = template.prompt(*parts)  # type: ignore[arg-type]
    except InputError:
        return None  # Training would have left the row out.
    ours, theirs = (
        one if isinstance(one, str) else template.tokenizer.decode(one)
        for one in (tokens, reply.prompt)
    )
    # llama.cpp gives text, and tokenizers differ in the spaces that they decode.
    if len(tokens) == reply.prompt_tokens and ours.replace(" ", "") == theirs.replace(" ", ""):
        return None
    at = max(agreement(ours, theirs) - 20, 0)
    return (
        f"the server's prompt has {theirs[at : at + 80]!r}, and training's {ours[at : at + 80]!r}"
    )


async def _sampling(
    server: Server, trained: Trained, asks: Sequence[Ask]
) -> tuple[bool, list[str]]:
    """Whether greedy answers are random, and the findings. No server tells all of its defaults."""
    findings, temperature = [], trained.sampling.temperature
    penalties = trained.sampling.model_dump(include={*PENALTIES_OFF})
    if trained.temperatures and temperature not in trained.temperatures:
        findings.append(
            f"The sampling differs: the temperature is {temperature:g}, and the drafter was "
            f"trained for {trained.temperatures[0]:g}. Pass that as --temperature and serve at "
            "it, or train with serve.temperature at this one."
        )
    random = penalised = 0
    for ask in asks:
        left = ask.but(temperature=0, max_tokens=_PROBE_TOKENS)
        pair = [left, left.sampled(GenerateConfig(**penalties))]
        # A cached prompt is rounded differently, so only a second and third answer are compared.
        for tries in (pair, [*pair, left]):
            answers = [reply and reply.ids for reply in (await server.take_turn(tries, 1)).replies]
            if answers[0] == answers[1]:
                break
        else:
            random += answers[0] != answers[2]
            penalised += answers[0] == answers[2]
    if random > len(asks) / 2:
        return True, [
            *findings,
            "The sampling differs: at temperature 0, the server answers one prompt in several "
            "ways. Remove whatever overrides the requests' settings.",
        ]
    if trained.temperatures and penalised >= min(2, len(asks)):
        settings = ", ".join(f"{key} = {value:g}" for key, value in penalties.items())
        findings.append(
            f"The sampling differs: the server's default penalties change greedy answers. The "
            f"drafter was trained with {settings}. Make those the server's defaults, or train with "
            "its penalties in generate.*."
        )
    return False, findings
