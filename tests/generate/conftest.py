import threading

import pytest

from tests.generate.mock import KEY, Handler, Server, echo


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("asyncdflash.generate.engines.server.FIRST_DELAY", 0.001)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answer, server.ending = [], echo, threading.Event()
        server.models = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.ending.set()
        server.shutdown()
        thread.join()
