"""`bench` against stand-in servers: the figures, each planted fault, and bad input."""

import shutil
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack

import orjson
import pytest

from asyncdflash import api
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.outputs.speedup import gain_in_words, load_bench
from asyncdflash.serve import server as client
from tests.pictures import asking, png
from tests.runs import ROOT, Run, write_rows
from tests.runtime.test_cluster import free_port
from tests.serve.stand_in import Clock, Handler, Listener, StandIn
from tests.targets import CHAT_TEMPLATE, save_tiny_target, tiny_tokenizer

KEY = "sk-made-up-for-tests"
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
TOKENIZER = tiny_tokenizer(THINKING)
each_server = pytest.mark.parametrize("name", [VLLM, SGLANG, LLAMA_CPP])


def length(accepts, drafted):
    return sum(accepts**slot for slot in range(drafted + 1))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, chats):
    """A run with blocks of 8 and thinking off, whose log says that its drafter is good."""
    target = save_tiny_target(tmp_path_factory.mktemp("thinker"))
    TOKENIZER.save_pretrained(target)
    changes = {"data.holdout": 4, "data.thinking": False, "drafter.block_size": 8, "train.steps": 1}
    changes["drafter.kind"] = "dflash"  # llama.cpp takes no DFlash 2 that is this narrow.
    run = Run(target, chats, tmp_path_factory.mktemp("run"), changes).train()
    good = {"by_slot": [0.75**slot for slot in range(1, 8)]}
    write_rows(run.out / "metrics.jsonl", [a | good if "by_slot" in a else a for a in run.lines])
    return run


class Bench:
    """Starts stand-ins, and runs the command on them with a copy of the run."""

    def __init__(self, cli, folder, stack):
        self.cli, self.stack, self.clock, self.run = cli, stack, Clock(), folder / "run"
        rows = [{"prompt": f"Private question {n}?"} for n in range(8)]
        self.data = write_rows(folder / "prompts.jsonl", rows)

    def start(self, name, **faults):
        kept = orjson.loads((self.run / "holdout.json").read_bytes())
        known = dict(
            zip(map(tuple, kept["prompts"]), kept.get("plain", kept["answers"]), strict=True)
        )
        sound = {"template": {"enable_thinking": False}, "tokenizer": TOKENIZER, "known": known}
        server = StandIn(name, self.clock, **sound | faults)
        listener = self.stack.enter_context(Listener(("127.0.0.1", 0), Handler))
        listener.stand_in, server.url = server, f"http://127.0.0.1:{listener.server_port}/v1"
        threading.Thread(target=listener.serve_forever, args=[0.005]).start()
        self.stack.callback(listener.shutdown)
        return server

    def ask(self, url, *words):
        return self.cli("bench", "--endpoint", url, "--data", self.data, *words)

    def __call__(self, name, *words, baseline=None, text=False, **faults):
        self.server = self.start(name, **faults)
        self.baseline = self.start(name, **faults | {"drafted": 0} | (baseline or {}))
        words = "--baseline", self.baseline.url, "--drafter", self.run, *words
        url = self.server.url
        return self.ask(url, *words).out if text else self.ask(url, *words, "--json").json


@pytest.fixture
def bench(cli, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    shutil.copytree(finished.out, tmp_path / "run")
    take_turn = client.Server.take_turn

    async def with_streams_known(self, asks, concurrency):
        bench.clock.streams = concurrency
        return await take_turn(self, asks, concurrency)

    with ExitStack() as stack:
        bench = Bench(cli, tmp_path, stack)
        monkeypatch.setattr(client, "perf_counter", lambda: bench.clock.now)
        monkeypatch.setattr(client.Server, "take_turn", with_streams_known)
        yield bench


def test_the_python_function_gives_the_commands_fields(bench):
    server = bench.start(VLLM)
    result = api.bench(endpoint=server.url, data=bench.data, drafter=bench.run, limit=4)
    printed = bench.ask(server.url, "--limit", 4, "--json").json
    assert vars(result).keys() == printed.keys() and load_bench(bench.run) == result
    assert (result.server, result.prompts) == (VLLM, 4) and result.acceptance_length > 1


def named(result, *starts):
    """Assert that there are just these findings, and return them as one text."""
    found = result["findings"]
    assert len(found) == len(starts) and all(map(str.startswith, found, starts)), found
    return " ".join(found)


@each_server
def test_a_sound_server_gets_its_true_figures_and_no_finding(bench, name):
    result = bench(name, "--concurrency", 1, "--concurrency", 2)
    named(result)
    assert result["server"] == name and result["other_traffic"] is False
    assert result["acceptance_length"] == pytest.approx(length(0.75, 7), rel=0.08)
    assert result["acceptance_length"] == pytest.approx(1 + sum(result["acceptance_by_slot"]))
    assert result["round_cost"] == pytest.approx(1.17)
    assert result["drafted_tokens"] == 7 and result["command"] is None
    assert result["stops_paying_at"] is None
    assert result["loads"][0].items() <= result.items()
    for streams, load in enumerate(result["loads"], 1):
        step = bench.baseline.round_cost(streams)
        assert load["baseline_tokens_per_second"] == pytest.approx(streams * 100 / step * 128 / 127)
        speedup = load["acceptance_length"] * step / bench.server.round_cost(streams)
        assert load["speedup"] == pytest.approx(speedup)
        assert load["speedup_range"][0] < speedup < load["speedup_range"][1]


def test_the_servers_take_turns_at_going_first_with_the_same_prompts(bench):
    order = []
    bench(VLLM, "--limit", 4, asked=order, baseline={"model": "plain"})
    timed = [body for body in order if "Private" in str(body) and body["max_tokens"] == 128]
    assert [body.pop("model") for body in timed] == ["served", "plain", "plain", "served"] * 2
    assert timed[::2] == timed[1::2] and len({str(body) for body in timed}) == 4


@each_server
def test_a_server_that_is_not_drafting(bench, name):
    result = bench(name, drafted=0)
    named(result, "The server is not drafting")
    assert result["acceptance_length"] is result["stops_paying_at"] is None


def test_the_printed_commands_follow_what_was_measured(bench, finished):
    again = finished.but(out=bench.run).arguments
    text = bench.cli(*again).out
    assert "No speed-up has been measured" in text and "--spec-draft-n-max 7" in text
    assert "No speed-up has been measured" in (bench.run / "drafter/README.md").read_text()
    result = bench(LLAMA_CPP, drafted=5, token_cost=0.6)
    text = bench.cli(*again).out
    assert bench.cli("report", bench.run).status == 0
    for shown in text, (bench.run / "report.html").read_text():
        assert f"llama.cpp at {result['speedup']:.2f} times" in shown and "slowed it down" in shown
        assert "--spec-draft-n-max 5" in shown
        assert "n-max 7" not in shown and "--speculative-num-draft-tokens 8" in shown


@each_server
def test_another_template_and_another_thinking_switch(bench, name):
    other = tiny_tokenizer("Be brief." + THINKING)
    assert "8 of 8" in named(bench(name, tokenizer=other), "The server's chat template")
    text = named(bench(name, template={}), "The server's thinking switch is on")
    assert ("--reasoning off" if name == LLAMA_CPP else '{"enable_thinking": false}') in text


def test_clients_that_send_the_thinking_switch_need_no_default(bench):
    named(bench(VLLM, "--set", "data.thinking=false", template={}))


@pytest.mark.parametrize("name", [VLLM, LLAMA_CPP])
def test_a_default_penalty(bench, name):
    assert "default penalties" in named(bench(name, penalty=1.2), "The sampling differs")


def test_another_temperature_and_one_that_is_overridden(bench):
    assert "is 0.8" in named(bench(VLLM, "--temperature", 0.8), "The sampling differs")
    result = bench(SGLANG, samples=True, baseline={"samples": False})
    assert "several ways" in named(result, "The baseline writes other", "The sampling differs")


@each_server
def test_another_model(bench, name):
    named(bench(name, weights="a fine-tune's"), "The server serves another model")


def test_a_drafter_outside_its_run_is_checked_by_name_and_stores_nothing(bench, monkeypatch):
    folder = shutil.copytree(bench.run / "drafter", bench.run.parent / "alone")
    monkeypatch.chdir(folder.parent)
    target = orjson.loads((bench.run / "run.json").read_bytes())["target"]
    shutil.copytree(target, "org/Model")
    words = "--drafter", folder, "--set", "target.model=org/Model", "--json"
    named(bench.ask(bench.start(VLLM, root="other/model-FP8").url, *words).json)
    done = bench.ask(bench.start(VLLM, root="org/Larger").url, *words)
    named(done.json, "The server serves another model")
    assert "cannot tell" in done.err and not list(folder.parent.rglob("bench.json"))


def test_traffic_that_is_unlike_the_training_data(bench):
    named(bench(VLLM, accepts=0.5), "The traffic is unlike")


def test_a_server_that_has_loaded_a_worse_drafter(bench):
    result = bench(VLLM, accepts=0.1, accepts_held_out=0.1, token_cost=0.002)
    named(result, "The server accepts less than training", "Too few drafted tokens")


def test_verifying_that_costs_too_much(bench):
    result = bench(SGLANG, drafted=1, token_cost=0.9)
    named(result, "The drafter is good, and verifying costs too much")
    assert result["round_cost"] == pytest.approx(2.0) and result["stops_paying_at"] == 1


@pytest.mark.parametrize("name", [VLLM, LLAMA_CPP])
def test_long_prompts_are_not_blamed_on_verifying(bench, name):
    result = bench(name, prompt_cost=5000)
    named(result, "The prompts take most of the time")
    assert result["round_cost"] == pytest.approx(1.17)


def test_the_load_at_which_the_drafter_stops_paying(bench):
    loads = [f"--concurrency={streams}" for streams in (1, 12)]
    text = bench(VLLM, *loads, "--max-new-tokens=64", token_cost=0.09, text=True)
    assert "Stops paying       at concurrency 12" in text
    assert "The drafter stops paying at concurrency 12" in text


@each_server
def test_other_traffic_does_not_pass_for_ours(bench, name):
    alone = bench.ask(bench.start(name).url, "--json").json["acceptance_length"]
    result = bench(name, other_traffic=True, baseline={"other_traffic": False})
    assert result["other_traffic"]
    if name == VLLM:
        named(result, "The server had other traffic in 4 of 4", "The acceptance length is unknown")
        assert result["acceptance_length"] is None
        result = bench(name, other_traffic=True, own_counts=True)
        named(result, "The server had other traffic", "The baseline had other traffic")
    else:
        named(result, "The server had other traffic")
    assert result["acceptance_length"] == pytest.approx(alone)


def test_the_rounded_totals_of_an_old_llama_cpp_are_no_other_traffic(bench):
    young = bench(LLAMA_CPP)
    old = bench(LLAMA_CPP, totals=Counter(tokens=10**9, rounds=10**8))
    named(old)
    assert old["acceptance_by_slot"] == young["acceptance_by_slot"]


def test_servers_with_no_metrics(bench):
    named(bench(VLLM, metrics=False), "The acceptance length is unknown")
    named(bench(VLLM, metrics=False, own_counts=True))
    result = bench(LLAMA_CPP, metrics=False)
    named(result)
    assert result["acceptance_length"] > 3 and result["other_traffic"] is None


def test_a_bad_baseline_and_prompts_that_were_trained_on(bench, finished):
    def is_quoted():
        return "times its baseline" in gain_in_words(load_bench(bench.run))

    named(bench(SGLANG))
    assert is_quoted()
    named(bench(SGLANG, baseline={"drafted": 1}), "The baseline is drafting too")
    assert not is_quoted()
    named(bench(VLLM, baseline={"weights": "others"}), "The baseline writes other answers")
    assert not is_quoted()
    bench.data = finished.data
    named(bench(VLLM, "--limit", 8), "The figures are too high for new prompts")
    assert not is_quoted()


def test_the_run_keeps_the_result_for_its_drafter_with_nothing_private(bench, caplog):
    result = bench(VLLM, tokenizer=tiny_tokenizer("Private rule." + THINKING))
    assert orjson.loads(orjson.dumps(load_bench(bench.run))) == result
    path = bench.run / "bench.json"
    text = path.read_text()
    assert not any(word in text for word in ("Private", "127.0.0.1", "/models", "prompts.jsonl"))
    weights = bench.run / "drafter/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"??")
    assert load_bench(bench.run) is None
    path.write_text('{"format": 2}')
    assert load_bench(bench.run) is None and "upgrade asyncdflash" in caplog.text
    server = bench.start(VLLM)
    done = bench.ask(server.url, "--drafter", bench.run / "drafter")
    assert (done.status, server.asked, path.read_text()) == (2, [], '{"format": 2}')
    assert "bench.json" in done.err


def test_with_no_baseline_and_no_drafter_it_needs_no_torch(bench):
    code = (
        "import sys; from asyncdflash_cli.main import run\n"
        "sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    words = "bench", "--endpoint", bench.start(LLAMA_CPP).url, "--data", bench.data, "--json"
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
    result = orjson.loads(done.stdout)
    assert result["speedup"] is None and result["acceptance_length"] > 3


@pytest.mark.slow
def test_an_adapters_drafter_is_measured_with_the_adapter(bench):
    path = bench.run / "drafter/config.json"
    values = orjson.loads(path.read_bytes())
    target = values["asyncdflash"]["target"]
    values["asyncdflash"]["base"] = "org/base"
    path.write_bytes(orjson.dumps(values))
    for name, model in (VLLM, "adapter"), (SGLANG, "base:adapter"):
        cards = [{"id": "adapter", "parent": "base"}]
        bench(name, "--limit=1", "--set", f"target.model={target}", cards=cards)
        assert {body["model"] for body in bench.server.asked + bench.baseline.asked} == {model}


def test_images_are_sent_as_a_client_would_send_them(bench):
    (bench.data.parent / "a.png").write_bytes(png(0))
    write_rows(bench.data, [{"prompt": "What?", "image": "a.png"}])
    named(bench(VLLM))
    for server in bench.server, bench.baseline:
        timed = [body["messages"] for body in server.asked if "cache_salt" in body]
        assert timed == [[asking("What?", png(0))]] * 4


def test_a_refused_prompt_is_left_out_and_named(bench):
    done = bench.ask(bench.start(VLLM, refuses={"question 3": 400}).url, "--json")
    named(done.json, "The figures leave out 1 of 8 prompts")
    assert done.err.count("prompts.jsonl, line 4") == 1 and done.json["prompts"] == 7


@pytest.mark.parametrize("name", [VLLM, LLAMA_CPP])  # One refuses, and the other cuts short.
@pytest.mark.parametrize("contexts", [(10**6, 200), (200, 10**6)])
def test_equally_fast_servers_are_equal_though_one_has_less_room(bench, name, contexts):
    rows = [{"prompt": f"{n} {'long ' * 26 * (n % 2)}"} for n in range(8)]
    write_rows(bench.data, rows)
    loads = "--concurrency=1", "--concurrency=2"
    faults = {"drafted": 0, "prompt_cost": 300, "context": contexts[0]}
    result = bench(name, *loads, baseline={"context": contexts[1]}, **faults)
    assert [load["speedup"] for load in result["loads"]] == pytest.approx([1, 1])
    assert result["prompts"] == 4 and "leave out 4 of 8 prompts" in " ".join(result["findings"])


@each_server
def test_prompts_that_were_sent_before_are_not_timed_from_the_cache(bench, name):
    words, faults = ("--concurrency=2", "--concurrency=1"), {"prompt_cost": 100}
    cached = bench(name, *words, cached=set(), baseline={"cached": set()}, **faults)
    for load, expected in zip(cached["loads"], bench(name, *words, **faults)["loads"], strict=True):
        assert load["speedup"] == pytest.approx(expected["speedup"])


@each_server
def test_a_second_command_is_not_timed_from_the_cache_of_the_first(bench, name):
    faults = {"prompt_cost": 100, "cached": set(), "baseline": {"cached": set()}}
    assert bench(name, **faults)["speedup"] == pytest.approx(bench(name, **faults)["speedup"])


def test_the_requests_have_the_sampling_that_the_run_measured_with(bench, finished, tmp_path):
    shutil.rmtree(bench.run)
    target = shutil.copytree(finished.target, tmp_path / "target")
    (target / "generation_config.json").write_text('{"repetition_penalty": 1.2, "top_k": 20}')
    changes = finished.values | {"serve.temperature": 0.7, "generate.top_p": 0.9}
    Run(target, finished.data, bench.run, changes).train()
    named(bench(VLLM, penalty=1.2))
    timed = [body for body in bench.server.asked + bench.baseline.asked if "cache_salt" in body]
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2}
    assert len(timed) == 16 and all(sampling.items() <= body.items() for body in timed)
    assert "default penalties" in named(bench(LLAMA_CPP), "The sampling differs")
    named(bench(VLLM, penalty=1.2, weights="a fine-tune's"), "The server serves another model")


@pytest.mark.parametrize(
    ("faults", "status", "message"),
    [
        ({"name": "a gateway"}, 2, "is not vLLM, SGLang or llama.cpp"),
        ({"refuses": {"Private": 400}}, 2, "refused every prompt"),
        ({"refuses": {"": 401}}, 2, "set OPENAI_API_KEY"),
        ({"refuses": {"question 3": 500}}, 1, "line 4 (HTTP 500"),
        ({"refuses": {"question 3": 200}}, 1, "line 4 with no completion"),
    ],
)
def test_a_bad_server_gets_a_clear_error_with_no_secret(bench, faults, status, message):
    done = bench.ask(bench.start(**{"name": VLLM} | faults).url + "?key=hush", "--concurrency=2")
    assert (done.status, done.out) == (status, "") and message in done.err
    assert "hush" not in done.err and KEY not in done.err


def test_bad_arguments_are_refused_before_any_request(bench):
    server = bench.start(VLLM)
    texts = write_rows(bench.run / "texts.jsonl", [{"text": "Just a text."}])
    for words, message in [
        (["--baseline", server.url + "/"], "--baseline is the same server"),
        (["--baseline", "localhost"], "--baseline should be like"),
        (["--drafter", bench.run / "none"], "there is no drafter"),
        (["--concurrency", 0], "--concurrency"),
        (["--temperature", -1], "generate.temperature"),
    ]:
        done = bench.ask(server.url, *words)
        assert done.status == 2 and message in done.err, done.err
    done = bench.ask(server.url, "--baseline", f"http://127.0.0.1:{free_port()}/v1")
    assert done.status == 1 and "cannot reach --baseline" in done.err
    bench.data = texts
    assert "no usable prompt" in bench.ask(server.url).err and not server.asked
