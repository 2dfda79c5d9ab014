import shlex
import subprocess
import sys

import pytest
import typer.main

from asyncdflash_cli.main import app
from tests.runs import ROOT

COMMANDS = typer.main.get_command(app).commands
HEAVY = {"torch", "transformers", "numpy", "anyio", "jinja2", "fsspec", "rich"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_a_whole_summary_and_examples_that_parse(cli, name):
    overview = cli("--help").out
    assert "..." not in overview.partition("Commands:")[2]
    for page in [overview] if name == "cache" else [overview, cli(name, "-h").out]:
        lines = map(str.strip, page.splitlines())
        examples = [line for line in lines if line.startswith(f"asyncdflash {name} ")]
        assert examples
        for example in examples:
            COMMANDS[name].make_context(name, shlex.split(example)[2:])


def test_help_and_the_package_import_nothing_heavy():
    code = (
        "import sys, asyncdflash; from asyncdflash_cli.main import run\n"
        f"for name in {list(COMMANDS)}: assert run([name, '--help']) == run(['--help']) == 0\n"
        f"sys.exit(', '.join({HEAVY} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("trian", "'train'"),
        ("evaluate", "'eval'"),
        ("cache prnue", "'prune'"),
        ("train --taget x", "--target"),
        ("train --set train.step=3", "train.steps?"),
        ("plan --set drafter.blocksize=8", "drafter.block_size?"),
        ("train --set wandb=mine", "track.wandb?"),
    ],
)
def test_a_slip_suggests_what_was_meant(cli, typed, meant):
    done = cli(*typed.split())
    assert (done.status, meant in done.err) == (2, True), done.err
