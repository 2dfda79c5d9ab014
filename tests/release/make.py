"""The script that made `fixtures/`. It is a record: the fixtures are never made again or edited.

It ran with a checkout of release 0.1.0 (commit c6d7f00) first on the import path, and this folder
copied into that checkout's tests:

    python -m tests.release.make FOLDER
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import orjson

from asyncdflash.config import Config
from asyncdflash.config.load import known_keys
from asyncdflash_cache.bundle import Bundle
from tests.release import surface
from tests.runs import write_chats, write_rows
from tests.targets import save_letter_target

# The command, killed as it is about to record its third batch of answers.
KILLED_WRITING = """
import itertools, os
from asyncdflash.decoding.output import Output
from asyncdflash_cli.main import main
record, batches = Output.record, itertools.count(1)
Output.record = lambda s, new: os.kill(os.getpid(), 9) if new and next(batches) == 3 else record(s, new)
main()
"""  # noqa: E501
LOCAL_PATH = re.compile(rb"/(work|root|tmp|home|usr)/")
# For the keys whose default is no value, and whose type does not list its choices.
EXAMPLES = {
    **dict.fromkeys(["drafter.target_layers", "drafter.sliding_layers"], ([0, 1],)),
    **dict.fromkeys(["data.paths", "cache.trust"], ("a", ["a", "b"])),
    "workers.targets": ("cpu", ["cuda:0+cuda:1", "cuda"]),
    "workers.drafters": ("cpu", ["cuda:0", "cuda:1"]),
    "data.columns": ({"prompt": "question"},),
}


def run(*words, start=("-m", "asyncdflash_cli"), status=0, **environment):
    command = [sys.executable, *start, *words]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE)
    assert done.returncode == status, words
    return orjson.loads(done.stdout) if "--json" in words else None


def config_values():
    """For each key, values that the release takes: all its choices, where it has some."""
    values = {}
    for key in known_keys():
        section, _, name = key.rpartition(".")
        field = (type(getattr(Config(), section)) if section else Config).model_fields[name]
        kinds = (field.annotation, *typing.get_args(field.annotation))
        choices = [typing.get_args(k) for k in kinds if typing.get_origin(k) is typing.Literal]
        text = str(field.annotation)
        usual = (True, False) if "bool" in text else ("name",) if "str" in text else (8,)
        if "float" in text:
            usual = (0.5,)
        values[key] = EXAMPLES.get(key) or (choices[0] if choices else usual)
    return values


def signed_bundle(scratch):
    """A real warmup's bundle, less the members that name a path of the machine that built it."""
    cache = scratch / "built"
    settings = ["--set", f"cache.dir={cache}", "--set", "compile.target=false"]
    # The variable is part of the key, so that no later run can take this bundle for its own.
    warmed = run("warmup", *surface.SHAPE, *settings, "--json", ATEN_CPU_CAPABILITY="avx2")
    (path,) = (cache / "bundles").glob("*.bundle")
    whole, unpacked = Bundle.parse(path.stem, path.read_bytes()), scratch / "unpacked"
    whole.archive().unpack(unpacked)
    files = [file for file in unpacked.rglob("*") if file.is_file()]
    clean = [file for file in files if not LOCAL_PATH.search(file.read_bytes())]
    print(f"the bundle keeps {len(clean)} of its {len(files)} members")
    path.write_bytes(Bundle.build(whole.header.manifest.fields, unpacked, clean).encode())
    run("cache", "keygen", str(scratch / "release"))
    run("cache", "push", "store", "--sign", str(scratch / "release.key"), "--dir", str(cache))
    shutil.copy(scratch / "release.pub", "release.pub")
    return warmed


def main(folder, scratch):
    folder.mkdir()
    os.chdir(folder)
    os.environ["ASYNCDFLASH_CACHE_DIR"] = str(scratch / "cache")
    save_letter_target(Path("target"))
    write_chats(Path("chats.jsonl"), count=16)
    write_rows(Path("prompts.jsonl"), [{"prompt": "count " * (12 - n)} for n in range(12)])

    run(*surface.FINISHED, "--out", "finished")
    killed = {"status": -signal.SIGKILL}
    faults = ("-m", "tests.faults", "sum:13:kill", "--")  # in step 7, with two drafters
    run(*surface.STOPPED, "--out", "stopped", start=faults, **killed)
    run(*surface.ANSWERS, "--out", "half/answers.jsonl", start=("-c", KILLED_WRITING), **killed)
    run(*surface.TOKENS)
    warmed = signed_bundle(scratch)

    # What the release itself makes of them, in a copy.
    os.chdir(shutil.copytree(folder, scratch / "copy"))
    run(*surface.STOPPED, "--out", "stopped")
    for kind, trained in (("dflash", "finished"), ("dflash2", "stopped")):
        run("export", trained, "--out", str(folder / "drafters" / kind))
    resumed = run(*surface.ANSWERS, "--out", "half/answers.jsonl", "--json")
    measured = {
        kind: run("eval", str(folder / "drafters" / kind), *surface.EVAL, "--json")
        for kind in ("dflash", "dflash2")
    }
    expected = {
        "losses": {name: surface.losses(name) for name in ("finished", "stopped")},
        "answers": surface.conversations("half/answers.jsonl"),
        "tokens_left_to_write": resumed["tokens"],
        "acceptance_length": {kind: one["acceptance_length"] for kind, one in measured.items()},
        "data": run(*surface.TOKENS, "--json"),
    }
    public = {
        "commands": surface.commands(),
        "config": config_values(),
        "json": surface.reported_fields(run) | {"warmup": sorted(warmed)},
        "python": surface.python_names(),
    }
    for name, value in (("expected", expected), ("surface", public)):
        (folder / f"{name}.json").write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2))
    for path in folder.rglob("*"):
        assert path.is_dir() or not LOCAL_PATH.search(path.read_bytes()), path
    folder.with_name("fixtures.sha256").write_text(surface.checksums(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).absolute(), Path(temporary))
