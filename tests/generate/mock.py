"""A server of the chat completions API on loopback, which answers as a test tells it to."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson

from tests.generate.rows import chat, write_rows

KEY = "sk-made-up-for-tests"


def completion(content, finish_reason="stop", **fields):
    choice = {"message": {"content": content, **fields}, "finish_reason": finish_reason}
    tokens = 512 if finish_reason == "length" else 2
    return 200, {"choices": [choice], "usage": {"completion_tokens": tokens}}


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

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        cards = [{"id": card} if isinstance(card, str) else card for card in self.server.models]
        self.wfile.write(orjson.dumps({"data": cards}))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def arguments(folder, url, rows, *settings):
    data = ["--data", write_rows(folder / "data.jsonl", rows)] if rows else []
    flags = [part for setting in settings for part in ("--set", setting)]
    out = folder / "out.jsonl"
    return ["generate", "--target", "org/model", *data, "--out", out, "--endpoint", url, *flags]


def questions(count):
    return [{"prompt": f"Q{n}"} for n in range(count)]


def answered(count):
    return [chat(f"user: Q{n}", f"assistant: Re: Q{n}") for n in range(count)]


def prompts_asked(server):
    asked, server.asked = server.asked, []
    return sorted({body["messages"][-1]["content"] for _, _, body in asked})
