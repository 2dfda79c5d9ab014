"""Servers on loopback that speak as vLLM, SGLang and llama.cpp do, and keep a made-up time.

`test_real_servers.py` checks the fields and counters here against the real vLLM's and llama.cpp's.
SGLang's, and vLLM's counts in a reply, are from their source.
"""

import random
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import orjson

from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM

OWNERS = {VLLM: "vllm", SGLANG: "sglang", LLAMA_CPP: "llamacpp"}


@dataclass
class Clock:
    """The time, which only the servers advance, and the requests that are in flight."""

    now: float = 0.0
    streams: int = 1
    lock: Any = field(default_factory=threading.Lock)


@dataclass
class StandIn:
    """A sound server. Each field after `known` can plant a fault."""

    name: str
    clock: Clock
    tokenizer: Any
    known: dict  # the target's answers to the run's held-out prompts
    drafted: int = 7
    accepts: float = 0.75  # the chance that a slot is right if those before it were
    accepts_held_out: float = 0.75
    token_cost: float = 0.01  # what each token after a pass's first adds to it, in plain steps
    prompt_cost: float = 0.0
    slowness: float = 1.0
    weights: str = "the target's"
    model: str = "served"
    root: str = "/models/target"
    template: dict = field(default_factory=dict)  # its defaults for the chat template
    penalty: float = 1.0
    samples: bool = False
    metrics: bool = True
    own_counts: bool = False  # vLLM's --per-request-spec-decode-metrics
    other_traffic: bool = False
    slots: int = 256
    refuses: dict = field(default_factory=dict)  # a status for each text in a request
    context: int = 10**6  # the most tokens of a prompt with its answer
    cards: list = field(default_factory=list)
    totals: Counter = field(default_factory=Counter)
    asked: list = field(default_factory=list)
    cached: set | None = None  # the prompts that cost nothing to read again

    def round_cost(self, streams):
        return 1 + 0.1 * bool(self.drafted) + self.token_cost * (streams * (self.drafted + 1) - 1)

    def get(self, path):
        if path == "/v1/models":
            card = {"id": self.model, "owned_by": OWNERS.get(self.name, self.name)}
            more = {"meta": {"n_vocab": 264}} if self.name == LLAMA_CPP else {"root": self.root}
            return 200, {"data": [card | one for one in [more, *self.cards]]}
        if path == "/health":
            return 200, {}
        if path == "/props" and self.name == LLAMA_CPP:
            return 200, {"total_slots": self.slots}
        if path == "/metrics" and self.metrics:
            return 200, self.page().encode()
        return 501 if self.name == LLAMA_CPP else 404, {}

    def page(self):
        totals, lines = self.totals, {}
        if self.name == SGLANG:
            return f'sglang:generation_tokens_total{{is_streaming="false"}} {totals["tokens"]}\n'
        if self.drafted or self.name == LLAMA_CPP:
            lines["spec_decode_num_drafts_total"] = totals["rounds"]
            lines["spec_decode_num_accepted_tokens_total"] = totals["accepted"]
        if self.name == VLLM:
            lines["generation_tokens_total"] = totals["tokens"]
            lines["request_decode_time_seconds_sum"] = totals["seconds"]
            text = [f'vllm:{name}{{engine="0"}} {float(value)}' for name, value in lines.items()]
        else:
            lines |= {"tokens_predicted_total": totals["tokens"], "requests_processing": 0}
            text = [f"llamacpp:{name} {value:g}" for name, value in lines.items()]
        slot = f"{OWNERS[self.name]}:spec_decode_num_accepted_tokens_per_pos_total"
        text += [f'{slot}{{position="{at}"}} {totals[at]}' for at in range(self.drafted)]
        return "\n".join(text) + "\n"

    def post(self, body):
        self.asked.append(body)
        for text, status in self.refuses.items():
            if text in str(body):
                return status, {"error": {"message": "no"}}
        prompt = body.get("prompt") or self.tokenizer.apply_chat_template(
            body["messages"],
            add_generation_prompt=True,
            return_dict=False,
            **self.template | body.get("chat_template_kwargs", {}),
        )
        count, key = min(body["max_tokens"], self.context - len(prompt)), tuple(prompt)
        if count < 1 or (count < body["max_tokens"] and self.name != LLAMA_CPP):
            return 400, {"error": {"message": "too long"}}
        penalty = body.get("repeat_penalty" if self.name == LLAMA_CPP else "repetition_penalty")
        how = self.weights, penalty or self.penalty, self.samples and len(self.asked)
        own = self.known.get(key, []) if how == ("the target's", 1.0, False) else []
        ids = [*own, *random.Random(str((key, how))).choices(range(4, 260), k=count)][:count]
        accepts = self.accepts_held_out if key in self.known else self.accepts
        rounds = self.decode(count, accepts, random.Random(str(key)))
        seconds = len(rounds) * self.round_cost(self.clock.streams) * self.slowness / 100
        self.clock.now += (seconds + self.read(key, body) / 100) / self.clock.streams
        self.count(count, rounds, seconds)
        if self.other_traffic:
            self.count(65, [self.drafted] * 8, 1)
        return 200, self.reply(body, prompt, ids, rounds, seconds)

    def read(self, prompt, body):
        """What a prompt costs, in plain steps."""
        if self.cached is None or (self.name == LLAMA_CPP and body.get("cache_prompt") is False):
            return self.prompt_cost
        key = prompt, self.name != LLAMA_CPP and body.get("cache_salt")
        known = key in self.cached
        self.cached.add(key)
        return 0 if known else self.prompt_cost

    def decode(self, count, accepts, rng):
        """How many drafted tokens each round accepts."""
        rounds, left = [], count - 1
        while left > 0:
            right = 0
            while right < min(self.drafted, left - 1) and rng.random() < accepts:
                right += 1
            rounds.append(right)
            left -= right + 1
        return rounds

    def count(self, tokens, rounds, seconds):
        self.totals.update(tokens=tokens, seconds=seconds)
        if self.drafted:
            self.totals.update(rounds=len(rounds), accepted=sum(rounds))
            self.totals.update(slot for right in rounds for slot in range(right))

    def reply(self, body, prompt, ids, rounds, seconds):
        choice, drafts = {"finish_reason": "length"}, self.drafted and rounds
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        reply = {"choices": [choice], "usage": usage}
        histogram = [rounds.count(right) for right in range(self.drafted + 1)]
        if self.name == VLLM and body["return_token_ids"]:
            choice["token_ids"] = ids
            (choice if "prompt" in body else reply)["prompt_token_ids"] = prompt
            counts = {"speculative_decoding": {"acceptance_histogram": histogram}}
            reply["metrics"] = counts if self.own_counts and drafts else None
        elif self.name == SGLANG and body["return_token_ids"]:
            choice["token_ids" if "prompt" in body else "response_token_ids"] = ids
            choice["prompt_token_ids"] = prompt
            if drafts and body["return_spec_tokens_details"]:
                counts = {"spec_correct_drafts_histogram": histogram[: max(rounds) + 1]}
                counts["spec_num_proposed_drafts"] = len(rounds) * self.drafted
                reply["sglext"] = {"spec_tokens_details": counts}
        elif body["verbose"] and body["return_tokens"]:
            reply["__verbose"] = {"tokens": ids, "prompt": self.tokenizer.decode(prompt)}
            reply["timings"] = {"predicted_ms": 1000 * seconds}
            reply["timings"] |= {"draft_n_accepted": sum(rounds)} if drafts else {}
        return reply


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.server.stand_in.get, self.path.partition("?")[0])

    def do_POST(self):
        body = orjson.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path.startswith("/v1/completions" if "prompt" in body else "/v1/chat/")
        self.answer(self.server.stand_in.post, body)

    def answer(self, route, argument):
        with self.server.stand_in.clock.lock:
            status, value = route(argument)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else orjson.dumps(value))

    def log_message(self, *arguments):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # An error cancels other requests.
            super().handle_error(request, client_address)
