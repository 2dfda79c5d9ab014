"""The manual's keys, links, paths and messages exist, and its commands run."""

import ast
import re
import shlex
import shutil

import pytest
import typer.main

from asyncdflash.config import known_keys, load_config
from asyncdflash_cli.main import app
from tests.runs import ROOT, write_rows

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]}
SOURCES = [path for root in ("asyncdflash", "cache", "cli") for path in (ROOT / root).rglob("*.py")]
# These commands are parsed but not run. `warmup` and `doctor` compile, a tiny random target cannot
# make up a usable prompt, URLs, the hub and W&B need a network, and a GGUF needs the target's.
NOT_RUN = re.compile(r"^warmup |^doctor|data\.invent|://|track\.wandb|--hub|\.gguf|--server")


def commands(page):
    """The arguments of each `asyncdflash` command that a page shows as code."""
    text = PAGES[page].read_text().replace("\\\n", " ")
    code = "\n".join(re.findall(r"^```.*?^```|^    [^\n]*", text, re.M | re.S))
    lines = re.findall(r"^ *(?:(?:srun )?torchrun .*? )?asyncdflash (.*)", code, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def tables(page, heading):
    """The text of a page's tables whose first column has this heading."""
    return "".join(re.findall(rf"^\| {heading} \|.*\n(?:\|.*\n)+", PAGES[page].read_text(), re.M))


def test_the_reference_lists_exactly_the_keys():
    rows = re.findall(r"^\| (`.*?) \|", tables("reference.md", "Key"), re.M)
    assert sorted(re.findall(r"`(.*?)`", " ".join(rows))) == sorted(known_keys())


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.toml")), ids=lambda p: p.name)
def test_every_shipped_config_loads_and_its_data_exists(path):
    config = load_config(path)
    assert config.target.model
    assert all((ROOT / data).exists() for data in config.data.paths)


def test_the_shipped_data_loads(cli, tiny_target):
    files = [p for p in (ROOT / "configs").rglob("*") if p.is_file() and p.suffix != ".toml"]
    assert files
    for path in files:
        counts = cli("data", path, "--target", tiny_target, "--json").json
        assert counts["conversations"] + counts["prompts_only"] == path.read_text().count("\n")


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES.values():
        for link, part in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page.name, link)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if part else [""]
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert part in anchors, (page.name, link, part)
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"].read_text(), re.M)
    assert sorted(listed) == [page.name for page in MANUAL]


def test_the_paths_that_the_manual_names_and_the_pages_that_the_source_names_exist():
    for file in [*PAGES.values(), *SOURCES]:
        folders = "docs" if file in SOURCES else "asyncdflash|benchmarks|configs|docs|tests"
        for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*\w", file.read_text()):
            assert (ROOT / path).exists(), (file.name, path)


def test_the_map_has_every_part_of_the_source_and_names_no_other():
    page, package = PAGES["architecture.md"].read_text(), ROOT / "asyncdflash"
    named = re.findall(r"`(\w[\w/]*(?:/|\.py))`", page)
    assert [one for one in named if not ((package / one).exists() or (ROOT / one).exists())] == []
    parts = {path.relative_to(package).parts[0] for path in package.rglob("[!_]*.py")}
    assert parts <= {*re.findall(r"`([\w.]+)/?`", tables("architecture.md", "Where"))}


def test_the_manual_names_every_command_and_flag():
    text = " ".join(page.read_text() for page in [PAGES["README.md"], *MANUAL])
    words, waiting = {*re.findall(r"[\w-]+", text)}, [typer.main.get_command(app)]
    while waiting:
        command = waiting.pop()
        inner = getattr(command, "commands", {})
        waiting += inner.values()
        flags = {name for one in command.params for name in one.opts if name.startswith("--")}
        assert {*inner, *flags} - words == set()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_parses_and_sets_real_keys(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        load_config(settings=command.make_context(page, words).params.get("settings") or [])


def test_every_make_target_exists():
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
    for page in PAGES.values():
        assert {*re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M)} <= {*targets}


@pytest.mark.parametrize(
    "page", ["README.md", "fine-tune.md", "data.md", "training.md", "serving.md"]
)
def test_the_commands_run_in_order(page, cli, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("chats.jsonl", "more.jsonl", "more/chats.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(unbroken.data, name)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"count to {n}"} for n in range(12)])
    write_rows(tmp_path / "held_out.jsonl", [{"prompt": "count"}])
    shutil.copytree(unbroken.target, "models/mine")
    shutil.copytree(unbroken.out / "drafter", "drafters/base")
    if not any(words[0] == "train" and "runs/mine" in words for words in commands(page)):
        shutil.copytree(unbroken.out, "runs/mine")
    small = {"train.steps": 2, "generate.max_new_tokens": 8, "data.regenerate": None}
    small = unbroken.but(small).settings[2:]
    monkeypatch.setattr("asyncdflash.plan.minutes.Prices.more", lambda *_: 0)  # Nobody has an hour.
    stand_ins = {"Qwen/Qwen3-8B": "models/mine", "MODEL": "models/mine", "2000": "2"}
    stand_ins["train.epochs=12"] = "train.steps=3"
    runnable = [words for words in commands(page) if not NOT_RUN.search(" ".join(words))]
    assert runnable
    for words in runnable:
        settings = [] if words[0] in ("report", "export") else small
        # The small settings place the workers on the CPU, and a run's own config has them.
        if {"--gpus", "runs/mine/config.toml"} & {*words}:
            settings = []
        done = cli(*(stand_ins.get(word, word) for word in words), *settings)
        assert done.status == 0 and done.out, (words, done.err)


def test_every_message_in_troubleshooting_is_in_the_source():
    messages = []
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(
                str(one.value) if isinstance(one, ast.Constant) else "…" for one in parts
            )
            messages.append(re.sub("%[sd]", "…", text))
    source = "\0".join(messages)
    quoted = re.findall(r"^\| `([^`]*)` \|", tables("troubleshooting.md", "Message"), re.M)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []
