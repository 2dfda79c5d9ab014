import errno
import shutil
import subprocess
import sys
import threading
from urllib.parse import quote

import orjson
import pytest

from asyncdflash.generate.engines.server import STREAK
from tests.generate.mock import KEY, answered, arguments, completion, echo, prompts_asked, questions
from tests.generate.rows import CALL, TOOLS, chat, read_rows, write_rows
from tests.pictures import asking, png
from tests.targets import tiny_tokenizer


def test_every_passing_fault_is_retried(server, cli, tmp_path):
    faults = iter(
        [
            (429, {}, ("Retry-After", "0.01")),
            (500, b"oops"),
            "hang",
            None,
            (200, b""),
            (200, {"choices": []}),
            completion(None),
            completion("half", "abort"),
        ]
    )

    def answer(body):
        fault = next(faults, echo(body))
        return (server.ending.wait() and None) if fault == "hang" else fault

    server.answer = answer
    settings = "generate.retries=12", "generate.timeout_seconds=1"
    outcome = cli(*arguments(tmp_path, server.url, questions(1), *settings))
    assert outcome.status == 0 and "HTTP 429" in outcome.err
    assert read_rows(tmp_path / "out.jsonl") == answered(1)
    assert len(server.asked) == 9


def test_images_are_sent_and_stay_in_the_file_of_answers(server, cli, tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    server.answer = lambda body: completion("A shape.")
    assert not cli(*arguments(tmp_path, server.url, [{"prompt": "What?", "image": "a.png"}])).status
    ((*_, body),), (row,) = server.asked, read_rows(tmp_path / "out.jsonl")
    assert body["messages"] == row["messages"][:1] == [asking("What?", png(0))]


def test_concurrency_is_used_and_bounded(server, cli, tmp_path):
    together, active, peaks = threading.Barrier(3, timeout=60), [], []

    def answer(body):
        active.append(body)
        peaks.append(len(active))
        together.wait()
        active.remove(body)
        return echo(body)

    server.answer = answer
    assert not cli(*arguments(tmp_path, server.url, questions(12), "generate.concurrency=3")).status
    assert max(peaks) == 3
    assert read_rows(tmp_path / "out.jsonl") == answered(12)


def test_sigkill_loses_and_doubles_nothing(server, cli, tmp_path):
    stuck = threading.Event()

    def answer(body):
        if body["messages"][0]["content"] not in ("Q2", "Q6"):
            return echo(body)
        if body["messages"][0]["content"] == "Q6":
            stuck.set()
        server.ending.wait()
        return None

    server.answer = answer
    command = arguments(tmp_path, server.url, questions(9), "generate.concurrency=2")
    main = "from asyncdflash_cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", main, *map(str, command)]) as process:
        try:
            assert stuck.wait(120)
        finally:
            process.kill()
    assert not (tmp_path / "out.jsonl").exists()
    server.answer, server.asked = echo, []
    assert cli(*command, "--json").json["answers"] == 9
    assert read_rows(tmp_path / "out.jsonl") == answered(9)
    again = sorted(body["messages"][0]["content"] for _, _, body in server.asked)
    assert again == ["Q2", "Q6", "Q7", "Q8"]


def test_requests_and_replies_follow_the_api(server, cli, tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    replies = iter(
        [
            completion("Tw", "length", reasoning="Hm"),
            completion(None, "tool_calls", tool_calls=[call]),
        ]
    )
    server.answer = lambda body: next(replies)
    later = ["assistant: OLD", "user: More"] * 2
    row = chat("user: Add", CALL, "tool: 2", *later, "assistant: OLD") | {"tools": TOOLS}
    settings = "generate.endpoint_model=served", "data.thinking=true", "generate.max_new_tokens=9"
    result = cli(*arguments(tmp_path, server.url, [row], *settings), "--json").json
    assert result["notes"] == {"cut": 1, "kept_calls": 1, "ended_at_call": 1}
    path, authorization, body = server.asked[1]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (body["model"], body["max_tokens"], body["temperature"]) == ("served", 9, 0)
    switches = {"enable_thinking": True, "thinking": True}
    assert (body["tools"], body["chat_template_kwargs"]) == (TOOLS, switches)
    assert body["messages"][1]["tool_calls"][0]["id"] == body["messages"][2]["tool_call_id"]
    thought = {"role": "assistant", "content": "Tw", "reasoning_content": "Hm"}
    assert body["messages"][3] == thought
    assert read_rows(tmp_path / "out.jsonl")[0]["messages"][3:] == [
        thought | {"finish_reason": "length"},
        {"role": "user", "content": "More"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


@pytest.mark.parametrize(
    ("reply", "status", "tries", "cause"),
    [
        ((401, {"error": f"bad key {KEY}"}), 2, 1, "OPENAI_API_KEY"),
        ((404, {"error": "no such model"}), 2, 1, "generate.endpoint_model"),
        ((400, {"error": "odd role"}), 2, 2, "odd role"),
        ((429, {"error": {"code": "insufficient_quota"}}), 2, 1, "quota is spent"),
        ((307, b"", ("Location", "/elsewhere")), 2, 1, "HTTP 307"),
        ((429, b"", ("Retry-After", "86400")), 1, 1, "HTTP 429"),
        ((503, b"busy"), 1, 3, "same command to resume"),
        (completion(""), 1, 3, "an empty answer"),
    ],
)
def test_lasting_faults_end_the_run(server, cli, tmp_path, reply, status, tries, cause):
    server.answer = lambda body: reply
    outcome = cli(*arguments(tmp_path, server.url, questions(1), "generate.retries=2"))
    assert (outcome.status, len(server.asked)) == (status, tries)
    assert cause in outcome.err and "line 1" in outcome.err and KEY not in outcome.err
    assert not (tmp_path / "out.jsonl").exists()


def test_one_hopeless_prompt_does_not_block_the_rest(server, cli, tmp_path):
    odd = {"Q1": (400, {"error": "maximum context length is 8 tokens"}), "Q2": completion("")}
    server.answer = lambda body: odd.get(body["messages"][0]["content"]) or echo(body)
    command = arguments(tmp_path, server.url, questions(4), "generate.concurrency=1")
    result = cli(*command, "--json").json
    assert (result["conversations"], result["notes"]) == (2, {"failed": 2})


def test_credentials_in_the_url_reach_the_server_only(server, cli, tmp_path, monkeypatch):
    url = server.url.replace("://", "://me:hunter2@") + "?key=sesame"
    command = arguments(tmp_path, url, questions(2), "generate.concurrency=1")
    assert "drop one" in cli(*command).err
    monkeypatch.delenv("OPENAI_API_KEY")
    server.answer = lambda body: echo(body) if len(server.asked) == 1 else (500, {"error": url})
    outcome = cli(*command)
    assert outcome.status == 0 and "HTTP 500" in outcome.err
    assert server.asked[0][:2] == ("/v1/chat/completions?key=sesame", "Basic bWU6aHVudGVyMg==")
    left = outcome.err + "".join(p.read_text() for p in tmp_path.rglob("*") if p.is_file())
    assert "Re: Q0" in left and "hunter2" not in left and "sesame" not in left


def test_a_url_with_no_scheme_is_refused(server, cli, tmp_path):
    outcome = cli(*arguments(tmp_path, server.url.removeprefix("http://"), questions(1)))
    assert outcome.status == 2 and "should be like http://" in outcome.err


def test_made_up_prompts_repeat_neither_each_other_nor_the_data(server, cli, tmp_path):
    def answer(body):
        inventing = body["messages"][0]["content"].startswith("Make up")
        assert body["temperature"] == inventing
        assert not inventing or body["chat_template_kwargs"]["enable_thinking"] is False
        return completion(f"<think>Hm</think>Q{body['seed'] % 6}") if inventing else echo(body)

    server.answer = answer
    result = cli(*arguments(tmp_path, server.url, questions(2), "data.invent=4"), "--json").json
    assert result["invented"] == 4
    assert sorted(read_rows(tmp_path / "out.jsonl"), key=str) == answered(6)


def failing(body):
    """A server that always fails on one prompt, and refuses another."""
    odd = {"Q7": (500, {"error": "cannot parse"}), "Q200": (400, {"error": "odd role"})}
    return odd.get(body["messages"][0]["content"]) or echo(body)


def test_a_bad_row_costs_one_row_and_is_tried_again(server, cli, tmp_path):
    server.answer, out = failing, tmp_path / "out.jsonl"
    command = *arguments(tmp_path, server.url, questions(300)), "--json"
    good = [row for n, row in enumerate(answered(300)) if n not in (7, 200)]
    for asked in 300, 2:
        done = cli(*command)
        assert (done.status, done.json["answers"], done.json["notes"]) == (0, 298, {"failed": 2})
        assert [source.rpartition(" ")[2] for source in done.json["failed"]] == ["8", "201"]
        assert "cannot parse" in done.err and "odd role" in done.err
        assert (read_rows(out), len(prompts_asked(server))) == (good, asked)
    server.answer = echo
    assert cli(*command).json["failed"] == []
    assert (read_rows(out), prompts_asked(server)) == (answered(300), ["Q200", "Q7"])
    assert cli(*command).json["answers"] == 300 and not server.asked


@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_input_keeps_the_answers_to_its_other_rows(server, cli, tmp_path, finished):
    def answer(body):
        stops = not finished and body["messages"][0]["content"] == "Q9"
        return (401, {}) if stops else failing(body)

    server.answer, out = answer, tmp_path / "out.jsonl"
    one_by_one = "generate.concurrency=1"
    cli(*arguments(tmp_path, server.url, questions(10), one_by_one))
    server.answer, server.asked = echo, []
    for order, new in ([10, 8, 0, 1, 2, 3], ["Q10"]), ([8, 0], []), ([8, 0, 5, 11], ["Q11"]):
        rows = [questions(12)[n] for n in order]
        assert cli(*arguments(tmp_path, server.url, rows, one_by_one)).status == 0
        assert read_rows(out) == [answered(12)[n] for n in order]
        assert prompts_asked(server) == new


def test_copies_of_a_prompt_keep_answers_of_their_own(server, cli, tmp_path):
    server.answer = lambda body: completion(str(body["seed"]))
    cli(*arguments(tmp_path, server.url, questions(1) * 3))
    before = read_rows(tmp_path / "out.jsonl")
    cli(*arguments(tmp_path, server.url, [{"prompt": "New"}, *questions(1) * 3]))
    after = read_rows(tmp_path / "out.jsonl")[1:]
    assert sorted(after, key=str) == sorted(before, key=str) and len({*map(str, after)}) == 3


def test_a_streak_stops_the_job_only_if_the_server_is_at_fault(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(100), "generate.concurrency=1")
    command += ["--set", "generate.retries=0", "--json"]
    server.answer = lambda body: (503, b"down") if len(server.asked) > 10 else echo(body)
    done = cli(*command)
    assert (done.status, len(server.asked)) == (1, 10 + STREAK + 1)
    bad = {f"Q{n}" for n in range(20, 70)}
    server.answer = lambda body: (400, {}) if body["messages"][0]["content"] in bad else echo(body)
    assert cli(*command, "--set", "generate.max_failed=0.5").json["answers"] == 50


def test_a_server_that_has_gone_stops_a_job_but_spoils_no_finished_file(server, cli, tmp_path):
    server.answer = failing
    command = arguments(tmp_path, server.url, questions(9), "generate.retries=0")
    assert cli(*command).status == 0
    server.shutdown()
    server.server_close()
    done = cli(*command, "--json")
    assert (done.status, done.json["answers"]) == (0, 8) and "cannot reach" in done.err
    assert cli(*arguments(tmp_path, server.url, questions(10), "generate.retries=0")).status == 1


def test_a_run_that_has_trained_keeps_its_answers(server, tiny_run, tmp_path):
    server.answer = failing
    data = write_rows(tmp_path / "prompts.jsonl", questions(30))
    run = tiny_run.but({"data.paths": [str(data)], "generate.endpoint": server.url})
    run.train()
    before, server.answer, server.asked = (run.out / "answers.jsonl").read_bytes(), echo, []
    (run.out / "summary.json").unlink()
    run.train()
    assert (run.out / "answers.jsonl").read_bytes() == before and not server.asked
    assert before.count(b"\n") == 29


def test_a_server_with_no_tool_parser_is_asked_to_choose_none(server, cli, tmp_path):
    refusal = 400, {"error": '"auto" tool choice requires --enable-auto-tool-choice'}
    server.answer = lambda body: echo(body) if body.get("tool_choice") == "none" else refusal
    rows = [row | {"tools": TOOLS} for row in questions(3)]
    done = cli(*arguments(tmp_path, server.url, rows, "generate.concurrency=1"), "--json")
    assert (done.json["answers"], len(server.asked)) == (3, 4)
    assert done.err.count("no tool parser") == 1 and server.asked[-1][2]["return_token_ids"]


def test_a_strict_server_gets_only_the_standard_fields(server, cli, tmp_path):
    standard = {"model", "messages", "max_tokens", "temperature", "top_p", "seed"}
    server.answer = lambda body: echo(body) if body.keys() <= standard else (422, {})
    done = cli(*arguments(tmp_path, server.url, questions(3), "generate.concurrency=1"), "--json")
    assert (done.json["answers"], len(server.asked)) == (3, 4)
    assert done.err.count("refuses the fields") == 1


def test_a_server_is_sent_the_targets_sampling_and_stops(server, cli, tiny_target, tmp_path):
    target = shutil.copytree(tiny_target, tmp_path / "target")
    values = {"eos_token_id": 3, "repetition_penalty": 1.1, "top_p": 0.8, "temperature": 0.6}
    (target / "generation_config.json").write_bytes(orjson.dumps(values))
    command = arguments(tmp_path, server.url, questions(1), "generate.temperature=0.9")
    done = cli(*command, "--target", target)
    expected = {"temperature": 0.9, "top_p": 0.8, "top_k": -1, "min_p": 0, "repeat_penalty": 1.1}
    expected |= {"repetition_penalty": 1.1, "stop_token_ids": [2, 3], "skip_special_tokens": False}
    assert server.asked[0][2].items() >= expected.items()
    assert "taking top_p = 0.8, repetition_penalty = 1.1" in " ".join(done.err.split())


@pytest.mark.parametrize("name", ["token_ids", "response_token_ids", "__verbose"])
def test_each_servers_token_ids_are_learned(server, cli, tiny_target, tmp_path, name):
    ids = [*tiny_tokenizer().encode("a"), 3, 261, *tiny_tokenizer().encode("b"), 2]
    status, reply = completion("ab")
    if name == "__verbose":
        reply[name] = {"tokens": ids}
    else:
        reply["choices"][0][name] = ids
    server.answer = lambda body: (status, reply)
    assert cli(*arguments(tmp_path, server.url, questions(2)), "--json").json["tokens"] == 10
    counts = cli("data", tmp_path / "out.jsonl", "--target", tiny_target, "--json").json
    assert counts["supervised_tokens"] == 10


@pytest.mark.parametrize("spell", [str, quote, lambda text: text.replace("/", "\\/")])
def test_a_header_that_the_server_echoes_is_hidden(server, cli, tmp_path, monkeypatch, spell):
    monkeypatch.delenv("OPENAI_API_KEY")
    server.answer = lambda body: (401, f"bad header {spell(server.asked[0][1])}".encode())
    url = server.url.replace("://", "://me:hunter%3F%3F%3F2@")
    done = cli(*arguments(tmp_path, url, questions(1)))
    assert server.asked[0][1] == "Basic bWU6aHVudGVyPz8/Mg=="
    assert "bad header Basic" in done.err and "bWU6" not in done.err


def too_long(body):
    return 400, {"error": "This model's maximum context length is 8 tokens"}


def cut_by_the_context(body):
    status, reply = completion("Re", "length")
    reply["choices"][0]["token_ids"] = [70, 71]
    return status, reply


@pytest.mark.parametrize(
    "trouble",
    [lambda body: completion(""), lambda body: (429, {}), too_long, cut_by_the_context],
)
def test_a_servers_passing_trouble_fails_the_job_and_is_not_final(server, cli, tmp_path, trouble):
    def answer(body):
        prompt = body["messages"][0]["content"]
        return trouble(body) if prompt[0] == "Q" and int(prompt[1:]) >= 20 else echo(body)

    server.answer, out = answer, tmp_path / "out.jsonl"
    command = arguments(tmp_path, server.url, questions(100), "generate.retries=0")
    done = cli(*command)
    assert done.status == 1 and "80 of 100 rows failed" in done.err and not out.exists()
    server.answer, server.asked = echo, []
    assert cli(*command).status == 0
    assert read_rows(out) == answered(100)
    assert prompts_asked(server) == sorted(f"Q{n}" for n in range(20, 100))


@pytest.mark.parametrize(
    ("rows", "share", "most"), [(10, None, 2), (150, None, 3), (10, 0, 0), (100, 0.29, 29)]
)
def test_max_failed_is_the_most_that_may_fail(server, cli, tmp_path, rows, share, most):
    settings = [] if share is None else [f"generate.max_failed={share}"]
    command = arguments(tmp_path, server.url, questions(rows), "generate.retries=0", *settings)
    for failures, status in (most + 1, 1), (most, 0):
        bad = {f"Q{n}" for n in range(failures)}
        server.answer = lambda body, bad=bad: (
            (503, {}) if body["messages"][0]["content"] in bad else echo(body)
        )
        done = cli(*command, "--json")
        assert done.status == status
    assert len(done.json["failed"]) == most
    assert [text.split()[0] for text in done.json["findings"]] == [str(most)] * bool(most)


def test_cut_answers_are_a_finding_that_names_no_row(server, cli, tmp_path):
    server.answer = lambda body: completion("A", "length" if len(server.asked) > 1 else "stop")
    command = arguments(tmp_path, server.url, questions(3), "generate.concurrency=1")
    for _ in range(2):
        (finding,) = cli(*command, "--json").json["findings"]
        assert finding.startswith("2 of the 3 answers were cut") and "data.jsonl" not in finding


def test_a_chat_that_outgrows_the_context_keeps_its_first_answers(server, cli, tmp_path):
    server.answer = lambda body: too_long(body) if len(body["messages"]) > 1 else echo(body)
    command = arguments(tmp_path, server.url, [chat("user: Q0", "user: Q1")])
    assert cli(*command, "--json").json["notes"] == {"failed": 1}
    assert read_rows(tmp_path / "out.jsonl") == answered(1)
    server.answer, server.asked = echo, []
    assert (cli(*command, "--json").json["answers"], prompts_asked(server)) == (2, ["Q1"])


def test_a_run_asks_for_no_answer_that_it_could_not_learn(server, tiny_run, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [*questions(12), {"prompt": "x" * 999}])
    tiny_run.but({"data.paths": [str(data)], "generate.endpoint": server.url}).train()
    assert len(server.asked) == 12


@pytest.mark.parametrize("rows", [8, 30])
def test_a_prompt_that_a_server_quotes_stays_out_of_the_run(server, cli, tiny_run, tmp_path, rows):
    server.answer = lambda body: (422, {"input": body["messages"]})
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Secret {n}"} for n in range(rows)])
    run = tiny_run.but({"generate.endpoint": server.url})
    run.data = data
    assert "Secret" in cli(*run.arguments).err
    server.answer = lambda body: (500, {"input": body["messages"]})
    assert cli(*run.but({"generate.retries": 0}).arguments).status == 1
    assert "HTTP 500" in run.summary["error"] and "Secret" not in run.summary["error"]


def by(model, **fields):
    def answer(body):
        status, reply = completion(f"By {model}")
        return status, reply | {"model": model, **fields}

    return answer


def test_a_server_of_another_model_is_stopped_at_its_first_reply(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(10), "generate.concurrency=1")
    server.answer = lambda body: by("org/model" if len(server.asked) <= 4 else "other/model")(body)
    done = cli(*command)
    assert (done.status, len(server.asked)) == (2, 5)
    assert "set generate.endpoint_model=other/model" in " ".join(done.err.split())

    def authors():
        return {row["messages"][1]["content"] for row in read_rows(tmp_path / "out.jsonl")}

    assert cli(*command, "--set", "generate.endpoint_model=other/model").status == 0
    assert authors() == {"By other/model"}
    server.answer, server.asked = by("/models/org/Model/"), []
    assert (cli(*command).status, len(server.asked)) == (0, 6)
    assert authors() == {"By org/model", "By /models/org/Model/"}


@pytest.mark.parametrize(("model", "status"), [("org/model", 0), ("org/other", 2)])
def test_sglang_repeats_any_name_so_its_list_of_models_counts(server, cli, tmp_path, model, status):
    server.answer, server.models = by("org/model", metadata={"weight_version": "1"}), [model]
    assert cli(*arguments(tmp_path, server.url, questions(2))).status == status


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("model.gguf", 0),
        ("/files/Model-Q4_K_M.gguf", 0),
        ("model.BF16-00001-of-00003.gguf", 0),
        ("org/model/Converted-135M-F16.gguf", 0),
        ("someone/model-GGUF:Q8_0", 0),
        ("/data/model", 0),
        ("/hub/models--org--model/snapshots/0a1b", 0),
        ("/hub/models--other--model/snapshots/0a1b", 2),
        ("model-base-Q4_K_M.gguf", 2),
        ("target.gguf", 2),
        ("other/model", 2),
    ],
)
def test_a_server_may_name_the_target_by_its_file(server, cli, tmp_path, name, status):
    server.answer = by(name)
    assert cli(*arguments(tmp_path, server.url, questions(2))).status == status


@pytest.mark.parametrize(
    ("name", "status"), [("link", 0), ("a/final-f16.gguf", 0), ("b/final", 2), ("b/final.gguf", 2)]
)
def test_folders_of_one_name_are_told_apart(server, cli, tmp_path, monkeypatch, name, status):
    for folder in ("a/final", "b/final"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/final")
    monkeypatch.chdir(tmp_path / "a")
    server.answer = by(str(tmp_path / name))
    assert cli(*arguments(tmp_path, server.url, questions(2)), "--target=final").status == status


@pytest.mark.parametrize(
    ("cards", "status"),
    [
        ([{"id": "/srv/org/model/"}], 0),
        ([{"id": "prod", "root": "org/model"}], 0),
        ([{"id": "prod", "root": "org/model"}, {"id": "org/model", "root": "org/model"}], 0),
        ([{"id": "prod", "root": "org/base"}], 2),
    ],
)
def test_vllm_is_asked_by_the_name_that_it_lists(server, cli, tmp_path, cards, status):
    names, server.models = [card["id"] for card in cards], cards
    server.answer = lambda body: by(names[0])(body) if body["model"] in names else (404, {})
    assert cli(*arguments(tmp_path, server.url, questions(3))).status == status


def test_sglangs_base_does_not_pass_for_an_adapter_that_it_has(server, cli, tmp_path):
    server.answer = lambda body: by(body["model"], metadata={"weight_version": "1"})(body)
    server.models = ["org/base", {"id": "model", "root": "org/model", "parent": "org/base"}]
    command = arguments(tmp_path, server.url, questions(2))
    assert cli(*command).status == 2
    assert cli(*command, "--set=generate.endpoint_model=org/base:model").status == 0


def test_a_new_chat_costs_nothing_of_those_that_open_alike(server, cli, tmp_path):
    rows = [chat("user: Hi", f"user: Q{n}") for n in range(4)]
    assert cli(*arguments(tmp_path, server.url, rows[1:])).status == 0
    server.asked = []
    assert cli(*arguments(tmp_path, server.url, rows)).status == 0
    assert prompts_asked(server) == ["Hi", "Q0"]


def test_a_disk_with_no_locks_takes_answers(server, cli, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    done = cli(*arguments(tmp_path, server.url, questions(2)))
    assert "has no locks" in done.err and read_rows(tmp_path / "out.jsonl") == answered(2)


@pytest.mark.parametrize("mark", "/?#")
def test_a_password_that_cuts_the_url_short_is_refused_unquoted(server, cli, tmp_path, mark):
    url = f"http://127.0.0.1:{server.server_port}{mark}sesame@127.0.0.1/v1"
    done = cli(*arguments(tmp_path, url, questions(1)))
    assert (done.status, server.asked) == (2, []) and "sesame" not in done.err


def test_a_prompt_in_a_lasting_refusal_stays_out_of_the_run(server, cli, tiny_run, tmp_path):
    server.answer = lambda body: (403, {"error": f"flagged: {body['messages']}"})
    write_rows(data := tmp_path / "private.jsonl", [{"prompt": "My secret"}] * 4)
    done = cli(*tiny_run.but({"generate.endpoint": server.url}).arguments, "--data", data)
    assert done.status == 2 and "flagged" in done.err
    assert "flagged" not in done.err.rpartition("error: ")[2]


def test_a_deleted_file_comes_back_from_the_journal_with_a_word_on_the_model(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(2))
    assert "other weights" not in cli(*command).err + cli(*command).err
    (tmp_path / "out.jsonl").unlink()
    assert "other weights" in cli(*command).err and len(server.asked) == 2


def test_a_short_context_is_not_final_where_a_server_gives_no_ids(server, cli, tmp_path):
    cut = completion("Re", "length")[1] | {"usage": {"completion_tokens": 40}}
    command, server.answer = arguments(tmp_path, server.url, questions(5)), lambda _: (200, cut)
    assert "context is too short" in cli(*command).err
    server.answer = echo
    assert cli(*command).status == 0 and read_rows(tmp_path / "out.jsonl") == answered(5)
