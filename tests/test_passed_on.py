"""What is made to be passed on holds none of the data's text, and survives any folder's name."""

import html
import json
import os
import shutil
import stat
import subprocess

import orjson
import pytest

from tests.runs import Run, chat, write_rows
from tests.serve.test_gguf import write_target
from tests.targets import save_tiny_adapter


@pytest.fixture(scope="module")
def run(tiny_target, tmp_path_factory):
    folder, system = tmp_path_factory.mktemp("private"), {"role": "system", "content": "canary 1"}
    rows = [{"messages": [system, *chat(f"canary {n}", "canary!")["messages"]]} for n in range(6)]
    changes = {"train.steps": 1, "data.holdout": 2, "data.max_length": 80, "drafter.kind": "dflash"}
    return Run(
        tiny_target, write_rows(folder / "rows.jsonl", rows), folder / "run", changes
    ).train()


def export_all(cli, source, out):
    """Write both pages, a folder and a GGUF file. Return what the commands print."""
    out.mkdir()
    gguf = "--target-gguf", write_target(out / "target.gguf"), "--draft-vocab", 64
    other = shutil.copytree(source, out.parent / "other")
    return [
        cli("report", source, "--out", out / "report.html", "--json").json,
        cli("report", source, other, "--out", out / "compared.html", "--json").json,
        cli("export", source, "--out", out / "drafter", "--json").json,
        cli("export", source, "--out", out / "drafter.gguf", *gguf, "--json").json,
    ]


def test_no_page_card_or_drafter_holds_the_datas_text(cli, run, tmp_path):
    assert b"canary" not in orjson.dumps(export_all(cli, run.out, tmp_path / "out"))
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(files) == 7 and not [path for path in files if b"canary" in path.read_bytes()]


@pytest.mark.parametrize("count", [1, 2])
def test_a_sample_is_shown_when_asked_for_and_only_to_its_owner(cli, run, tmp_path, count):
    runs, out = [run.out, shutil.copytree(run.out, tmp_path / "other")][:count], tmp_path / "a.html"
    for flags in ([], ["--sample"], []):
        assert cli("report", *runs, "--out", out, *flags).status == 0
        assert out.read_text().count("canary") == 2 * count * len(flags)
        assert bool(out.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)) != bool(flags)


def test_a_run_with_no_sample_says_so(cli, unbroken, tmp_path):
    assert "no sample" in cli("report", unbroken.out, "--out", tmp_path / "a.html", "--sample").err


def test_folders_whose_names_are_not_utf_8(cli, run, tiny_target, tmp_path):
    home = tmp_path / os.fsdecode(b"l'caf\xe9")
    source = shutil.copytree(run.out, home / "run")
    *_, folder, file = export_all(cli, source, home / "out")
    assert cli("report", source).status == 0
    data = shutil.copy(run.data, home)
    words = "--data", data, "--limit", 1, "--max-new-tokens", 4, "--json"
    assert cli("eval", home / "out/drafter", *words).json["identical"]
    assert cli("plan", "--data", data, *run.settings, "--json").json["steps"]
    save_tiny_adapter(tmp_path / "adapter", tiny_target)
    adapter, base = (
        shutil.copytree(one, home / one.name) for one in (tmp_path / "adapter", tiny_target)
    )
    done = cli("merge", adapter, "--out", tmp_path / "merged", "--set", f"target.base={base}")
    assert done.status == 0, done.err
    done = cli("merge", adapter, "--out", home / "merged")
    assert done.status == 2 and "not UTF-8" in done.err

    def after(flag, command):
        echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True)
        words = echoed.stdout.split(b"\0")
        return os.fsdecode(words[words.index(flag.encode()) + 1])

    assert after("--model-draft", file["serve"]["llama.cpp"]) == str(home / "out/drafter.gguf")
    drafter = after("--speculative-draft-model-path", folder["serve"]["SGLang"])
    config = json.loads(after("--speculative-config", folder["serve"]["vLLM"]))
    assert drafter == config["model"] == str(home / "out/drafter")


def test_lost_rows_and_cut_answers_stand_beside_the_figure(cli, run, tmp_path):
    rows = [chat(f"ask {n}") for n in range(8)] + [chat("too long " * 20)]
    other = run.but({"generate.max_new_tokens": 6}, tmp_path / "run")
    other.data = write_rows(tmp_path / "prompts.jsonl", rows)
    findings = other.train().summary["findings"]
    assert all(words in " ".join(findings) for words in ("1 of 9 ", "cut at the token limit"))
    assert cli("report", other.out).status == 0
    for name in ("drafter/README.md", "report.html"):
        text = html.unescape((other.out / name).read_text())
        assert all(finding in text for finding in findings)
