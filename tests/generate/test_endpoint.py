import email.utils
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson
import pytest

from asyncdflash.generate.engines import openai
from asyncdflash.generate.engines.openai import retry_after
from tests.generate.rows import CALL, TOOLS, chat, read_rows, write_rows

KEY = "sk-made-up-for-tests"


def completion(content, finish_reason="stop", **fields):
    choice = {"message": {"content": content, **fields}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 2}}


def echo(body):
    return completion("Re: " + body["messages"][-1]["content"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = orjson.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        if (reply := self.server.answer(body)) is None:
            return  # Drops the connection.
        status, value, *headers = reply
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else orjson.dumps(value))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(openai, "FIRST_PAUSE", 0.001)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answer, server.ending = [], echo, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.ending.set()
        server.shutdown()
        thread.join()


def arguments(folder, url, rows, *settings):
    data = ["--data", write_rows(folder / "data.jsonl", rows)] if rows else []
    flags = [part for setting in settings for part in ("--set", setting)]
    out = folder / "out.jsonl"
    return ["generate", "--target", "org/model", *data, "--out", out, "--endpoint", url, *flags]


def questions(count):
    return [{"prompt": f"Q{n}"} for n in range(count)]


def answered(count):
    return [chat(f"user: Q{n}", f"assistant: Re: Q{n}") for n in range(count)]


def test_every_passing_fault_is_retried(server, cli, tmp_path, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(openai.anyio, "sleep", sleep)
    faults = iter(
        [
            (429, {}, ("Retry-After", "7")),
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
    assert pauses[0] == 7 and len(pauses) >= 8
    assert all(0.0005 * 2**n <= pauses[n] <= 0.001 * 2**n for n in range(1, 8))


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
    assert read_rows(tmp_path / "out.jsonl") == answered(2)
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
    assert (body["tools"], body["chat_template_kwargs"]) == (TOOLS, {"enable_thinking": True})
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
        ((400, {"error": "odd role"}), 2, 1, "odd role"),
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
    assert (result["conversations"], result["notes"]) == (3, {"skipped": 1, "empty": 1})


def test_credentials_in_the_url_reach_the_server_only(server, cli, tmp_path, monkeypatch):
    url = server.url.replace("://", "://me:hunter2@") + "?key=sesame"
    command = arguments(tmp_path, url, questions(2), "generate.concurrency=1")
    assert "drop one" in cli(*command).err
    monkeypatch.delenv("OPENAI_API_KEY")
    server.answer = lambda body: echo(body) if len(server.asked) == 1 else (500, {"error": url})
    outcome = cli(*command)
    assert outcome.status == 1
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
        return completion(f"Q{body['seed'] % 6}") if inventing else echo(body)

    server.answer = answer
    result = cli(*arguments(tmp_path, server.url, questions(2), "data.invent=4"), "--json").json
    assert result["invented"] == 4
    assert sorted(read_rows(tmp_path / "out.jsonl"), key=str) == answered(6)


def test_retry_after_takes_each_documented_form():
    assert retry_after({"retry-after-ms": "250", "Retry-After": "1"}) == 0.25
    later = email.utils.formatdate(time.time() + 300, usegmt=True)
    assert 200 < retry_after({"Retry-After": later}) <= 300
    assert [retry_after({"Retry-After": text}) for text in ("soon", "-1", "nan", "a:b")] == [0] * 4
