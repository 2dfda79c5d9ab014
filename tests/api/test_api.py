import asyncio
import dataclasses
import inspect
import logging
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import anyio
import psutil
import pytest

import asyncdflash
from asyncdflash import api
from asyncdflash.files import as_text
from tests.runs import ROOT, write_rows

SIGNATURES = {
    "plan": "(config=None, *, target=None, data=None, gpus=None, settings=None)",
    "generate": "(*, target=None, data=None, out, endpoint=None, settings=None)",
    "train": "(config=None, *, target=None, data=None, out, settings=None, from_run=None)",
    "warmup": "(config=None, *, target=None, settings=None)",
    "evaluate": "(drafter, *, data, target=None, limit=None, settings=None, against=None, "
    "last_turn=False)",
    "export": "(run, *, out=None, step=None, target_gguf=None, quantize=None, draft_vocab=None, "
    "hub=None, public=False)",
    "bench": "(run=None, *, server=None, data=None, server_program=None, server_args='', "
    "target_gguf=None, endpoint=None, baseline=None, drafter=None, concurrency=1, limit=None, "
    "settings=None)",
}
RESULTS = [f"{n}Result" for n in ("Plan", "Generate", "Train", "Warmup", "Eval", "Export", "Bench")]
ERRORS = ["Error", "InputError", "Interrupted", "RunError"]
ENDLESS = {"train.steps": 100_000}


def arguments(run):
    return {"target": run.target, "data": run.data, "out": run.out, "settings": run.values}


@pytest.fixture
def stepping(caplog):
    """Set once the call's log has brought a step's line here."""
    seen = threading.Event()
    caplog.set_level(logging.INFO, "asyncdflash")
    caplog.handler.addFilter(lambda record: "step=2/" in record.getMessage() and seen.set())
    yield seen
    caplog.handler.filters.clear()


def assert_saved(run):
    assert run.summary["status"] == "interrupted"
    assert run.checkpoints == [run.summary["steps"]] == run.steps[-1:]


def test_the_public_surface_is_frozen_and_documented():
    """Names may be added here. None may change or go."""
    patch, twins = "make_compile_flags_thread_local", [f"{name}_async" for name in SIGNATURES]
    assert asyncdflash.__all__ == [patch]
    assert sorted(api.__all__) == sorted([patch, *SIGNATURES, *twins, *RESULTS, *ERRORS])
    page = (ROOT / "docs/reference.md").read_text()
    assert all(re.search(rf"`{name}\b", page) for name in api.__all__)
    for name in [*SIGNATURES, *twins]:
        found = inspect.signature(getattr(api, name)).parameters.values()
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in found])
        assert str(bare) == SIGNATURES[name.removesuffix("_async")] and str(bare) in page


def test_each_result_is_its_commands_json(cli, tiny_run, unbroken, tmp_path):
    def assert_same(result, *words, but=()):
        printed, returned = cli(*words, "--json").json, as_text(dataclasses.asdict(result))
        assert printed.keys() == returned.keys()
        assert all(printed[key] == returned[key] for key in printed.keys() - {*but}), words

    run, answers, drafter = tiny_run.but({"data.regenerate": None}), tmp_path / "a", tmp_path / "d"
    inputs = {"target": run.target, "data": run.data}
    planned = api.plan(**inputs, gpus="2xH100")
    assert_same(planned, "plan", "--target", run.target, "--data", run.data, "--gpus", "2xH100")
    written = api.generate(**inputs, out=answers, settings={"generate.max_new_tokens": 4})
    words = "--target", run.target, "--data", run.data, "--set=generate.max_new_tokens=4"
    assert_same(written, "generate", *words, "--out", answers, but=["tokens", "seconds"])
    exported = api.export(unbroken.out, out=drafter)
    assert_same(exported, "export", unbroken.out, "--out", drafter)


def test_the_guides_weekly_job_runs_and_its_process_never_imports_torch(unbroken, tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/fine-tune.md").read_text(), re.S)[1]
    assert len(script.strip().splitlines()) <= 10
    shutil.copytree(unbroken.target, tmp_path / "models/next")
    unbroken.but({"generate.max_new_tokens": 8, "data.holdout": 4}, tmp_path / "runs/mine").train()
    write_rows(tmp_path / "more.jsonl", [{"prompt": f"count to {n}"} for n in range(12)])
    write_rows(tmp_path / "held_out.jsonl", [{"prompt": "count"}, {"prompt": "go on"}])
    script += (
        "import sys\n"
        "assert 'torch' not in sys.modules\n"
        "assert (new.steps, check.prompts, check.identical) == (8, 2, True)\n"
        "assert new.verdict and check.verdict and 'vllm serve' in new.serve['vLLM']\n"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_warmup_names_the_bundle_that_it_leaves(tiny_run, shared_cache):
    warmed = api.warmup(
        target=tiny_run.target, settings=tiny_run.values | {"compile.enabled": True}
    )
    assert (shared_cache / f"bundles/{warmed.key}.bundle").exists() and warmed.graphs


def test_a_notebooks_interrupt_saves_the_run(tiny_run, stepping):
    """A notebook runs its cells inside a running loop, and its stop button sends SIGINT."""

    async def cell():
        api.train(**arguments(tiny_run.but(ENDLESS)))

    def stop_button():
        if stepping.wait(300):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=stop_button, daemon=True).start()
    before, loop = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        asyncio.new_event_loop(),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(cell())
    finally:
        signal.signal(signal.SIGINT, before)
        loop.close()
    assert_saved(tiny_run)


def test_an_awaited_run_leaves_the_loop_free_and_saves_when_cancelled(tiny_run, stepping):
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: api.train_async(**arguments(tiny_run.but(ENDLESS))))
            while not stepping.is_set():
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()

    anyio.run(main)
    assert_saved(tiny_run)


def test_a_run_saves_and_ends_when_its_caller_is_killed(tiny_run):
    options = arguments(tiny_run.but(ENDLESS))
    options = {key: value if key == "settings" else str(value) for key, value in options.items()}
    script = f"from asyncdflash import api; api.train(**{options!r})"
    metrics = tiny_run.out / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as caller:
        while not (metrics.exists() and b"loss" in metrics.read_bytes()):
            assert caller.poll() is None
            time.sleep(0.05)
        caller.kill()
        caller.stderr.read()  # it ends once no process is left to write to it
    assert_saved(tiny_run)


def test_a_call_whose_process_dies_is_an_error(tiny_run):
    async def main():
        others = set(psutil.Process().children())
        call = asyncio.create_task(api.train_async(**arguments(tiny_run)))
        await asyncio.sleep(0)
        (child,) = set(psutil.Process().children()) - others
        os.kill(child.pid, signal.SIGKILL)
        await call

    with pytest.raises(api.RunError, match="killed by signal 9"):
        asyncio.run(main())


def test_bad_input_is_an_input_error_from_either_process(tiny_run):
    with pytest.raises(api.InputError, match=r"did you mean train.steps\?"):
        api.train(out=tiny_run.out, settings={"train.step": 1})
    with pytest.raises(api.InputError, match="limit = 0"):
        api.evaluate(tiny_run.out, data=[tiny_run.data], limit=0)
    with pytest.raises(api.InputError, match="nothing to warm up"):
        api.warmup(target=tiny_run.target, settings={"compile.enabled": False})


def test_train_is_refused_under_torchrun(tiny_run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(api.InputError, match="under torchrun"):
        api.train(**arguments(tiny_run))


def test_an_interruption_survives_the_way_between_the_processes():
    arrived = pickle.loads(pickle.dumps(api.Interrupted(signal.SIGTERM, "step 3 is saved")))
    assert (arrived.status, str(arrived)) == (143, "stopped by SIGTERM: step 3 is saved")
