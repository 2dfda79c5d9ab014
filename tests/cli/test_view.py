"""The live view, on a real pseudo-terminal whose screen is kept by a terminal emulator."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import textwrap

import pyte
import pytest

from tests.runs import ROOT

HOSTILE = "[red]x[/red] :smile: \x1b]0;title\x07\x1b[2J\x9b31m\u202e"
SPELLED_OUT = r"[red]x[/red] :smile: \x1b]0;title\x07\x1b[2J\x9b31m\u202e"
COLOUR = re.compile(rb"\x1b\[(?:\d+;)*(?:3\d|9\d)[;m]")

# What a run tells the display, without the seconds that a run takes.
SCRIPT = f"""
    import logging, pathlib, sys, time, warnings
    import tqdm
    from asyncdflash.outputs.metrics import Metrics
    from asyncdflash.progress import phase
    from asyncdflash_cli.main import showing_logs

    with showing_logs():
        library = logging.getLogger("library")
        library.addHandler(logging.StreamHandler())
        metrics = Metrics(pathlib.Path(sys.argv[1]), 0)
        with phase("training", 1000, "steps") as progress:
            logging.getLogger("asyncdflash.data").warning("%s", {HOSTILE!r})
            for step in (1, 2, 3):
                warnings.warn_explicit("a library worries\\nat length", UserWarning, "a.py", step)
                warnings.warn("an old name", FutureWarning)
                metrics.add(dict(step=step, loss=9.0 - step, tokens=3000, seconds=2.0))
                progress.advance()
                time.sleep(0.05)
            library.warning("a library logs")
            if sys.stdout.isatty():
                list(tqdm.tqdm(range(9), "Downloading"))
            metrics.add(dict(event="holdout", after_step=3, acceptance_length=2.5))
            workers = {{
                "target-0": dict(device="cuda:0", busy=9, waiting=1),
                "drafter-0": dict(device="cuda:0", busy=5, waiting=5),
            }}
            gpus = {{"cuda:0": dict(memory_gb=61.24), "cuda:1": dict(memory_gb=20)}}
            metrics.add(dict(event="monitor", after_step=3, workers=workers, gpus=gpus))
            metrics.flush()
            time.sleep(0.7)
"""


class Terminal:
    def __init__(self, *arguments, **environment):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
        unset = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "PYTHONWARNINGS")
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        self.screen, self.raw, self.frames = pyte.Screen(80, 50), b"", []
        stream = pyte.ByteStream(self.screen)
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=inherited | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | environment,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        ) as process:
            os.close(theirs)
            while chunk := self._read(ours):
                self.raw += chunk
                stream.feed(chunk)
                self.frames.append("\n".join(map(str.rstrip, self.screen.display)).rstrip())
        os.close(ours)
        self.status, self.text = process.returncode, self.frames[-1]

    @staticmethod
    def _read(descriptor):
        try:
            return os.read(descriptor, 65536)
        except OSError:  # the other end has closed
            return b""


@pytest.fixture
def script(tmp_path):
    return "-c", textwrap.dedent(SCRIPT), tmp_path / "metrics.jsonl"


def test_a_real_run_shows_its_phases_figures_and_devices(tiny_run):
    terminal = Terminal("-m", "asyncdflash_cli", *tiny_run.but({"data.holdout": 2}).arguments)
    assert terminal.status == 0, terminal.text
    assert b"loading the target" in terminal.raw and b"warming up" in terminal.raw
    loss, length = tiny_run.losses[-1], tiny_run.events("holdout")[-1]["acceptance_length"]
    assert re.search(
        r"^training .* 8/8 steps .*\n"
        rf"loss {loss:.4f} +tokens/s [\d,]+ +held-out acceptance length {length:.2f} \(step 8\)\n"
        r"device +memory +busy +workers\n"
        r"cpu +[\d.]+ GB +\d+% +target-0 \d+% +target-1 \d+% +drafter-0 \d+% +drafter-1 \d+%$",
        terminal.text,
        re.M,
    ), terminal.text
    assert terminal.text.count("training ") == 1 and "step=" not in terminal.text


def test_ctrl_c_is_answered_above_the_view_and_a_second_leaves_the_cursor(tiny_run):
    terminal = Terminal("-m", "tests.faults", "sum:5:sigint-twice", "--", *tiny_run.arguments)
    assert terminal.status == 130
    assert re.search(r"Ctrl-C again exits at once\ntraining ", terminal.text), terminal.text
    assert not terminal.screen.cursor.hidden


def test_libraries_stay_above_the_view_and_text_stays_text(script):
    terminal = Terminal(*script)
    lines = terminal.text.splitlines()
    assert lines[:3] == [f"warning: {SPELLED_OUT}", "warning: a library worries", "a library logs"]
    assert re.fullmatch(r"training .* 3/1,000 steps 0:00:0\d \d:\d\d:\d\d left", lines[3])
    assert [" ".join(line.split()) for line in lines[4:]] == [
        "loss 6.0000 tokens/s 1,500 held-out acceptance length 2.50 (step 3)",
        "device memory busy workers",
        "cuda:0 61.2 GB 70% target-0 90% drafter-0 50%",
        "cuda:1 20.0 GB -",
    ]
    assert terminal.raw.count(b"61.2 GB") > 1, "it was drawn only at the end"
    assert b"Downloading" not in terminal.raw and terminal.screen.title == ""
    assert COLOUR.search(terminal.raw)


def test_no_color_keeps_the_view_and_drops_the_colours(script):
    terminal = Terminal(*script, NO_COLOR="1")
    assert "61.2 GB" in terminal.text and not COLOUR.search(terminal.raw)


def test_a_pipe_gets_plain_lines(script):
    done = subprocess.run([sys.executable, *script], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.splitlines() == [
        *("training", f"warning: {SPELLED_OUT}", "warning: a library worries", "a library logs")
    ]


def test_a_dumb_terminal_gets_no_escape(script):
    terminal = Terminal(*script, TERM="dumb")
    assert terminal.text.startswith("training\n") and b"\x1b" not in terminal.raw


def test_paths_stay_text_in_results_and_in_errors(cli, tmp_path):
    result = cli("cache", "list", "--dir", tmp_path / HOSTILE)
    error = cli("train", tmp_path / HOSTILE)
    assert SPELLED_OUT in result.out and SPELLED_OUT in error.err
