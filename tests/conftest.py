import os
from dataclasses import dataclass
from pathlib import Path

import orjson
import pytest
from hypothesis import settings

from asyncdflash.files import as_text
from asyncdflash_cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that each bundle is compiled once."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("ASYNCDFLASH_TEST_CACHE_DIR") or base / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASYNCDFLASH_CACHE_DIR", str(folder))
        yield Path(folder)


@pytest.fixture(scope="session", autouse=True)
def nothing_is_published():
    """A target of a real shape would otherwise have its drafter looked up on the real hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asyncdflash.model.drafter.published.TABLE", ())
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a tiny random Llama with a byte tokenizer and a chat template."""
    from tests.targets import save_tiny_target

    return save_tiny_target(tmp_path_factory.mktemp("llama"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return orjson.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("data", path, "--target", folder)`."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from tests.runs import write_chats

    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")


@pytest.fixture
def tiny_run(tiny_target, chats, tmp_path):
    """A short uncompiled run on the tiny target, not yet started."""
    from tests.runs import Run

    return Run(tiny_target, chats, tmp_path / "run")


@pytest.fixture(scope="session")
def unbroken(tiny_target, chats, tmp_path_factory):
    """`tiny_run`, finished. Do not change its folder."""
    from tests.runs import Run

    return Run(tiny_target, chats, tmp_path_factory.mktemp("unbroken")).train()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist can send only UTF-8, and some tests log the names of folders that are not."""
    report = yield
    report.sections = [(name, as_text(text)) for name, text in report.sections]
    return report
