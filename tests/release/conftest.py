import shutil

import orjson
import pytest

from tests.release.surface import FIXTURES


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


@pytest.fixture(scope="session")
def frozen():
    """Release 0.1.0's commands, config keys, JSON fields and Python names."""
    return orjson.loads((FIXTURES / "surface.json").read_bytes())
