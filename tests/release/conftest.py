import shutil

import orjson
import pytest

from tests.release.surface import FIXTURES, SECOND


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of the fixtures, which is also the working folder."""
    folder = shutil.copytree(FIXTURES, tmp_path / "release")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def expected():
    """What release 0.1.0 itself made of the fixtures."""
    return orjson.loads((FIXTURES / "expected.json").read_bytes())


@pytest.fixture(scope="session", params=[FIXTURES, SECOND], ids=["first", "second"])
def frozen(request):
    """A release's commands, config keys, JSON fields and Python names."""
    return orjson.loads((request.param / "surface.json").read_bytes())


@pytest.fixture
def second(tmp_path, monkeypatch):
    """A copy of the second release's fixtures, which is also the working folder."""
    folder = shutil.copytree(SECOND, tmp_path / "second")
    shutil.copytree(FIXTURES / "target", folder / "target")
    for name in ("chats.jsonl", "prompts.jsonl"):
        shutil.copy(FIXTURES / name, folder)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def second_expected():
    """What the second release itself made of its fixtures."""
    return orjson.loads((SECOND / "expected.json").read_bytes())
