"""What the releases offered is all still there. A later release may add, and never remove."""

from dataclasses import asdict

import orjson
import tomli_w

from asyncdflash.outputs.speedup import load_bench
from tests.release import surface


def lost(before, now):
    """By name, what `before` lists and `now` does not."""
    gone = {name: set(parts) - set(now.get(name, ())) for name, parts in before.items()}
    return {name: parts for name, parts in gone.items() if parts}


def test_every_command_takes_the_arguments_that_it_took(frozen):
    now = surface.commands()
    assert lost(frozen["commands"], now) == {}
    for command, before in frozen["commands"].items():
        for name, about in now[command].items():
            old = before.get(name, {"takes": about["takes"], "required": False})
            assert about["required"] <= old["required"], (command, name)
            widened = (old["takes"], about["takes"]) == ("a value", "values")
            assert about["takes"] == old["takes"] or widened, (command, name)


def test_every_config_key_takes_the_values_that_it_took(cli, frozen, tmp_path):
    """All of a config's faults are listed together, so one on purpose must be the only one."""
    path = tmp_path / "config.toml"
    for key, values in frozen["config"].items():
        for value in [{"a": 0.5}] if key == "data.weights" else values:  # It is a table.
            section, _, name = key.rpartition(".")
            tree = {section: {name: value}} if section else {name: value}
            path.write_text(tomli_w.dumps(tree))
            done = cli("plan", path, "--set", "on_purpose=1")
            (line,) = done.err.splitlines()
            assert done.status == 2 and "unknown key on_purpose" in line, (key, value)


def test_every_command_reports_and_stores_the_fields_that_it_did(cli, copy, tiny_run):
    reported = surface.reported_fields(lambda *words: cli(*words).json)
    compiled = tiny_run.but({"compile.enabled": True})
    reported["warmup"] = cli("warmup", *compiled.settings, "--json").json
    reported["bench"] = surface.fields(asdict(load_bench(surface.SECOND / "finished")))
    for release in (surface.FIXTURES, surface.SECOND):
        frozen = orjson.loads((release / "surface.json").read_bytes())
        assert lost(frozen["json"], reported) == {}
    for old, new in (("finished", "new/run"), ("store", "new/store")):
        before = surface.stored_fields(copy / old)
        before.pop(".answers.jsonl.generate/state.json", None)  # which only we ever read
        assert before and lost(before, surface.stored_fields(copy / new)) == {}

    assert cli(*surface.STOPPED, "--out", "new/default").status == 0
    stored = surface.stored_fields(copy / "new/default/drafter")
    assert lost(surface.stored_fields(copy / "drafters/dflash2"), stored) == {}


def test_every_public_python_name_can_be_used_as_it_was(frozen):
    now = surface.python_names()
    for name, before in frozen["python"].items():
        after = now[name]
        assert before.get("awaited") == after.get("awaited"), name
        for part in ("fields", "bases"):
            assert set(before.get(part, ())) <= set(after.get(part, ())), name
        old, new = before.get("parameters", []), after.get("parameters", [])
        positional = [one for one in old if one[1] != "KEYWORD_ONLY"]
        assert [one[:2] for one in new[: len(positional)]] == [one[:2] for one in positional], name
        assert {one[0] for one in old} <= {one[0] for one in new}, name
        required = [{one[0] for one in each if one[2] == "required"} for each in (new, old)]
        assert required[0] <= required[1], name
