import pytest

from asyncdflash.config import dump_config, load_config
from asyncdflash.errors import InputError

CLEAN = """seed = 3
[data]
paths = ["café\xa0True.jsonl"]
regenerate = true
max_length = 2048
[train]
lr = 0.0006
steps = 10000
optimizer = "adamw"
"""


@pytest.fixture
def load(tmp_path):
    def from_content(content, *settings, **flags):
        path = tmp_path / "run.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, settings, flags)

    return from_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r"),
        f"```toml\n{CLEAN}```\n",
        CLEAN.replace(" = ", "\xa0=\xa0"),
        CLEAN.replace("= true", "= True"),
        CLEAN.replace("= true", '= "TRUE"'),
        CLEAN.replace("[data]", "[Data]").replace("max_length", "Max-Length"),
        CLEAN.replace("0.0006", '"6e-4"').replace("2048", '"2048"').replace("10000", "1e4"),
        CLEAN.replace("adamw", "AdamW"),
        CLEAN.replace('["', '"').replace('"]', '"'),
    ],
    ids=range(13),
)
def test_a_config_as_people_save_it(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nstep = 3", r"run.toml: unknown key train.step; did you mean train.steps\?"),
        ("lr = 0.1", r"unknown key lr; did you mean train.lr\?"),
        ("[train]\nlr = -1", "train.lr = -1: it should be greater than 0"),
        ("[train]\nsteps = 10.000", "train.steps = 10.0: it should be a valid integer"),
        ('[train]\nsteps = "1,000"', "train.steps = '1,000'"),
        ("[train]\nsteps = true", "train.steps = True"),
        ("[train]\nsteps = 1\nepochs = 1", "train.steps or train.epochs, not both"),
        ("[train]\nlr = 0,5", "line 2: 'lr = 0,5' .* no comma"),
        ("train = 3", r"should be a table, as in \[train\]"),
        ("seed = 1\nSeed = 2", "Seed is given twice"),
        ("[target]\nmodel = Qwen/Qwen3-8B", "line 2: .*put text in quotes"),
        ("[target]\nmodel = \u201cx\u201d", "straight quotes"),
        ('[data]\npaths = "C:\\data"', "Windows path"),
        ("train:\n  lr: 1", "not JSON or YAML"),
        ("[workers]\ntargets = 'gpu'", "workers.targets = 'gpu': a device is"),
        ("[workers]\ntargets = 0", "workers.targets = 0"),
        ('seed = 1\n[data]\npaths = "é"'.encode("cp1252"), "line 3: not UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_an_error_names_the_key_or_line_and_the_cure(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_settings_beat_the_file_and_flags_beat_both(load):
    settings = ["seed=4", "train.epochs=2", "target.model=007", "compile.enabled=False"]
    config = load(CLEAN, *settings, "data.columns.prompt=2024", seed=5)
    assert (config.seed, config.train.steps, config.train.epochs) == (5, None, 2)
    assert (config.target.model, config.compile.enabled) == ("007", False)
    assert config.data.columns == {"prompt": "2024"}
    with pytest.raises(InputError, match="write KEY=VALUE"):
        load(CLEAN, "seed")


def test_a_dumped_config_reads_back(load):
    assert load(dump_config(load(CLEAN))) == load(CLEAN)


def test_credentials_are_neither_dumped_nor_quoted(load):
    url = "https://me:secret@store.example/cache?token=secret"
    assert "secret" not in dump_config(load("", f"cache.remote={url}"))
    for content in (f"[cache]\nremote = {url}", f"[cache]\nrequire = '{url}'"):
        with pytest.raises(InputError, match=r"store\.example") as error:
            load(content)
        assert "secret" not in str(error.value)
