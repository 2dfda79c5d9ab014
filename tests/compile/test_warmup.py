import os
import shutil
import site
import socket
import subprocess
import sysconfig
import venv
from pathlib import Path

import orjson
import pytest
import torch
import transformers

from asyncdflash.compile import compiler, graphs, internals
from asyncdflash.plan.planner import make_plan
from asyncdflash.warmup import warmup
from asyncdflash_cache import Cache
from tests.runs import Run, contents
from tests.targets import save_tiny_target, tiny_config


@pytest.fixture
def run(tiny_run):
    """A compiled run whose bundle is in the shared cache."""
    run = tiny_run.but({"compile.enabled": True})
    plan = make_plan(run.config)
    if Cache(plan.config.cache.folder).explain(plan.key_fields()):
        warmup(run.config)
    return run


def test_a_second_warmup_is_a_hit_and_needs_only_the_config(run, cli, tmp_path):
    shutil.copy(run.target / "config.json", tmp_path)
    settings = Run(tmp_path, None, None).but(run.values).settings
    warmed = cli("warmup", *settings, "--json").json
    assert warmed["cache"] == "hit"
    assert warmed["graphs"] >= 6
    planned = cli("plan", *settings, "--json").json
    assert (planned["cache"], planned["key"]) == ("hit", warmed["key"])


def test_a_miss_explains_itself_and_can_be_an_error(run, cli, monkeypatch):
    real = torch.__version__
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    for arguments in (run.arguments, ["warmup", *run.settings]):
        done = cli(*arguments, "--set", "cache.require=true")
        assert done.status == 1
        assert f"torch 2.99.0 here, {real} in the bundle" in done.err
    assert run.summary["status"] == "failed"


def test_a_dead_remote_is_a_warning_and_its_credentials_go_nowhere(run, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{unheard.getsockname()[1]}/bundles?token=hunter2"
        changes = {"cache.remote": url, "cache.allow_unsigned": True, "cache.require": True}
        done = cli(*run.but(changes | {"cache.dir": str(tmp_path / "empty")}).arguments)
    assert (done.status, "warning" in done.err, "hunter2" in done.err) == (1, True, False)
    written = b"".join(content for content, _ in contents(run.out).values())
    assert (b"/bundles" in written, b"hunter2" in written) == (True, False)


def test_a_miss_with_no_compiler_says_what_to_install(run, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    done = cli("warmup", *run.settings, "--set", "drafter.mlp_size=8")
    assert (done.status, "apt-get install g++" in done.err) == (2, True)


def test_a_gpu_also_needs_what_triton_needs(monkeypatch, tmp_path):
    assert compiler.missing(cuda=False) == []
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compiler.missing(cuda=False) == []
    assert "Triton needs a C compiler, and no-such-compiler" in compiler.missing(cuda=True)[0]
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"{tmp_path}/Python.h does not exist" in compiler.missing(cuda=True)[0]


def test_a_failed_compile_shows_its_cause(run, cli, monkeypatch):
    def fail(*_):
        raise RuntimeError(
            "the build failed\n" + "a long command\n" * 40 + "ld: cannot find -lcuda"
        )

    monkeypatch.setattr(graphs, "inductor", fail)
    done = cli("warmup", *run.settings, "--set", "compile.target=false")
    assert (done.status, "cannot find -lcuda" in done.err) == (1, True)
    assert "asyncdflash doctor" in done.err and done.err.count("a long command") < 12


def without(run, pattern, shared_cache, tmp_path):
    """The run, on a copy of its bundle that lacks the first file to match."""
    mine = shutil.copytree(shared_cache / "bundles", tmp_path / "cache/bundles").parent
    run = run.but({"cache.dir": str(mine)})
    with Cache(mine).open(make_plan(run.config).key_fields()) as entry:
        min(entry.folder.glob(pattern)).unlink()
        with internals.worth_keeping(entry.folder) as files:
            entry.publish(files)
    return run


@pytest.mark.parametrize("part", ["kernels/*.so", "graphs/mlp-*"])
def test_a_bundle_that_lacks_a_part_is_no_hit_and_is_mended(run, shared_cache, tmp_path, part):
    run = without(run, part, shared_cache, tmp_path)
    assert [warmup(run.config).cache for _ in range(2)] == ["miss", "hit"]


def test_a_bundle_names_neither_its_builders_scratch_folder_nor_the_target(run, shared_cache):
    with Cache(shared_cache).open(make_plan(run.config).key_fields()) as entry:
        content = b"".join(content for content, _ in contents(entry.folder).values())
    assert b"LlamaDecoderLayer" in content
    assert b"asyncdflash-scratch" not in content and b"/llama0" not in content


class Machine:
    """Another HOME, cache folder and install path, whose only compiler counts its calls."""

    def __init__(self, folder, compiler):
        self.folder, self.calls = folder, folder / "compiler calls"
        venv.create(folder / "venv", symlinks=True)
        (packages,) = (folder / "venv").glob("lib/*/site-packages")
        ignore = shutil.ignore_patterns("nvidia")
        for source in site.getsitepackages():
            shutil.copytree(
                source, packages, copy_function=_link, dirs_exist_ok=True, ignore=ignore
            )
            if Path(source, "nvidia").exists():
                (packages / "nvidia").symlink_to(Path(source, "nvidia"))
        for name in ("home", "tmp", "bin"):
            (folder / name).mkdir()
        self.calls.touch()
        then = f'exec {shutil.which("g++")} "$@"' if compiler else "exit 1"
        for name in ("g++", "gcc", "c++", "clang++"):
            (folder / "bin" / name).write_text(f"#!/bin/sh\necho $@ >> '{self.calls}'\n{then}\n")
            (folder / "bin" / name).chmod(0o755)
        self.environment = {
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "PATH": f"{folder / 'bin'}:{os.environ['PATH'] if compiler else ''}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            # torch's own keys would hold these two.
            "CXX": str(folder / "bin" / "c++"),
            "CI": "true",
        }

    def start(self, *arguments):
        command = [self.folder / "venv/bin/python", "-m", "asyncdflash_cli", *arguments, "--json"]
        return subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE)

    def __call__(self, *arguments):
        process = self.start(*arguments)
        out, _ = process.communicate()
        assert process.returncode == 0
        return orjson.loads(out)


def _link(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def check_serves_another_machine(run, losses, tmp_path, built_in_ci):
    other = Machine(tmp_path / "other", compiler=False)
    other.environment["CI"] = "" if built_in_ci else "true"
    remote = {"cache.remote": str(tmp_path / "store"), "cache.trust": str(tmp_path / "team.pub")}
    there = run.but(remote, tmp_path / "there")
    assert other(*there.arguments)["cache"] == "hit"
    assert other.calls.read_text() == ""
    assert there.losses == losses


def test_a_bundle_serves_another_install_that_has_no_compiler(run, cli, tmp_path):
    assert cli("cache", "keygen", tmp_path / "team").status == 0
    assert cli("cache", "push", tmp_path / "store", "--sign", tmp_path / "team.key").status == 0
    check_serves_another_machine(run, run.train().losses, tmp_path, os.environ.get("CI"))


@pytest.mark.slow
def test_three_processes_compile_once_and_their_bundle_outlives_their_machine(tiny_run, tmp_path):
    run, builder = tiny_run.but({"compile.enabled": True}), Machine(tmp_path / "builder", True)
    processes = [builder.start("warmup", *run.settings) for _ in range(3)]
    outcomes = [orjson.loads(process.communicate()[0])["cache"] for process in processes]
    assert sorted(outcomes) == ["hit", "hit", "miss"]
    builds = [line for line in builder.calls.read_text().splitlines() if "main.cpp" in line]
    assert len(builds) == len(set(builds)) > 5

    (bundle,) = (builder.folder / "home").rglob("*.bundle")
    bundle.write_bytes(bundle.read_bytes()[:-100])
    assert builder(*run.arguments)["cache"] == "miss"

    builder("cache", "keygen", tmp_path / "team")
    builder("cache", "push", tmp_path / "store", "--sign", tmp_path / "team.key")
    shutil.rmtree(builder.folder)
    check_serves_another_machine(run, run.losses, tmp_path, built_in_ci=True)


def test_a_quantised_target_runs_eagerly_and_one_line_says_why(tiny_run, tmp_path, cli):
    tiny_config(quantization_config={"quant_method": "awq", "bits": 4}).save_pretrained(tmp_path)
    changes = {"compile.enabled": True, "compile.target": True}
    done = cli("plan", *Run(tmp_path, None, None, changes).settings, "--json")
    assert done.json["compile_target"] is False
    assert done.err.count("the target runs eagerly: it is quantised") == 1


def test_a_target_that_fails_to_compile_runs_eagerly(
    run, unbroken, monkeypatch, caplog, shared_cache, tmp_path
):
    run = without(run, "graphs/target_layer-*", shared_cache, tmp_path)
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", torch.compiler.disable(mlp.forward))
    run.train()
    assert caplog.text.count("the target runs eagerly: it does not compile") == 1
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma4_text", "gpt_oss", "qwen3_5"])
def test_warmup_from_the_config_serves_training_for_each_family(family, chats, tmp_path):
    eager = Run(save_tiny_target(tmp_path / "target", family), chats, tmp_path / "eager")
    run = eager.but({"compile.enabled": True}, tmp_path / "compiled")
    warmup(run.config)
    assert run.train().losses == pytest.approx(eager.train().losses, rel=1e-4)
    assert (run.summary["cache"], run.summary["compiles_after_warmup"]) == ("hit", 0)
