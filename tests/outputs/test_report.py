import shutil
from contextlib import contextmanager

import orjson
import pytest

from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.speedup import Bench, Load, save_bench
from tests.release.surface import FIXTURES
from tests.runs import Run, contents, write_rows

HOSTILE = (
    "</pre></title></svg><script>console.error(1)</script>"
    '<img src=x onerror="console.error(2)">{{ 7 * 7 }}&amp;'
)


@pytest.fixture
def run(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.out, tmp_path / "<img src=x onerror=console.error(3)>")
    return Run(unbroken.target, unbroken.data, folder)


@pytest.fixture
def page(cli, run):
    """The command's JSON, and the page."""

    def write(*flags):
        return cli("report", run.out, "--json", *flags).json, (run.out / "report.html").read_text()

    return write


def change(path, **values):
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | values))


def event(name, step, **facts):
    return {"event": name, "after_step": step, "time": 1.8e9 + step, **facts}


@pytest.fixture
def eventful(run):
    """The run, with all that a page can show, and markup wherever text comes in."""
    workers = {
        "target-0": {"device": "cuda:0", "busy": 9, "waiting": 1},
        "drafter-0": {"device": "cuda:1", "busy": 4, "waiting": 6},
    }
    gpus = {"cuda:0": {"memory_gb": 61.24, "utilisation": 0.97}, "cuda:1": {}}
    events = [
        event("holdout", 4, acceptance_length=2.25, by_slot=[0.75, 0.375, 0.125]),
        event("resume", 4, cache="hit"),
        event("monitor", 5, workers=workers, gpus=gpus),
        event("out_of_memory", 5, worker=HOSTILE, in_step=6, conversations=3),
        event("checkpoint", 6, of_step=6, error=HOSTILE),
        event("holdout", 8, acceptance_length=2.0, by_slot=[0.5, 0.25, 0.25]),
        {"step": 9, "event": "skipped", "time": 1.9e9, "tokens": 1, "seconds": 1},
        event("from_a_later_release", 9, what=HOSTILE),
    ]
    write_rows(run.out / "metrics.jsonl", run.lines + events)
    blocks = [{"drafted": HOSTILE, "target": "!"}, {"drafted": "", "target": "\x1b[2J\u202e"}]
    sample = {"format": 1, "step": 8, "prompt": HOSTILE, "first": "\nSo", "blocks": blocks}
    write_rows(run.out / "sample.json", [sample])
    change(run.out / "summary.json", advice=HOSTILE, error=HOSTILE, best_step=4)
    change(run.out / "run.json", served={"model": HOSTILE})
    with (run.out / "config.toml").open("a") as config:
        config.write(f"# {HOSTILE}\n")
    first = {"concurrency": 1, "acceptance_length": 2.2, "tokens_per_second": 66.0}
    first |= {"tokens_per_second_range": [65.0, 67.0], "baseline_tokens_per_second": 50.0}
    first |= {"speedup": 1.32, "speedup_range": [1.3, 1.35]}
    loads = [Load(**first), Load(**first | {"concurrency": 8, "speedup": 0.9})]
    about = {"server": "vLLM", "date": "2026-01-02", "prompts": 16, "temperature": 0.0}
    save_bench(run.out, Bench(**first, **about, loads=loads, findings=[HOSTILE], stops_paying_at=8))
    return run


@contextmanager
def browsing(path):
    """A tab with the page. It must run nothing, fetch nothing, and suit both themes and a phone."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    address, requests, complaints = path.as_uri(), [], []
    with playwright.sync_playwright() as driver:
        arguments = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        tab = driver.chromium.launch(executable_path=chromium, args=arguments).new_page()
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", lambda error: complaints.append(str(error)))
        tab.goto(address)

        assert tab.locator("script, img").count() == 0
        yield tab

        def background(scheme):
            tab.emulate_media(color_scheme=scheme)
            return tab.evaluate("getComputedStyle(document.body).backgroundColor")

        assert background("dark") != background("light")
        tab.set_viewport_size({"width": 380, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    assert (len(requests), complaints) == (1, []), requests


def cells(tab, selector):
    rows = tab.locator(f"{selector} tr").all()
    return [row.locator("td, th").all_text_contents() for row in rows]


def test_the_page_in_a_browser(eventful, page):
    assert page("--sample")[0]["acceptance_length"] == 2.25, "it is that of the step that is served"
    with browsing(eventful.out / "report.html") as tab:

        def texts(selector):
            return tab.locator(selector).all_text_contents()

        assert tab.title().startswith(eventful.out.name)
        for selector in ("header b", "#error", "#advice", ".prompt", ".answer mark"):
            assert texts(selector) == [HOSTILE], selector
        assert texts(".answer") == [f"\nSo{HOSTILE}!" + r"\x1b[2J\u202e"]
        assert len(texts(".answer .block")) == 2
        assert texts("#slots .value") == ["75%", "38%", "12%"]
        assert texts("#cache dd")[0] == "hit"
        rows = [" ".join(row.split()) for row in texts("#devices tr")]
        assert rows[1].startswith("cpu ") and " GB " in rows[1]
        assert rows[2] == "cuda:0 61.2 GB 90% 97% target-0 90%"
        told = "\n".join(texts("#events tr"))
        assert all(word in told for word in ("Started", "Resumed", "Saved", "Skipped"))
        assert told.count(HOSTILE) == 3
        assert "holds step 4" in texts("#serving")[0]
        assert ["vllm serve" in command for command in texts(".command")] == [True, False, False]
        assert tab.locator("svg[role=img]").count() == 6
        loss = tab.locator("polyline").first
        assert len(loss.get_attribute("points").split()) == 8
        assert loss.bounding_box()["width"] > 200
        assert cells(tab, "#bench")[1] == ["1", "2.20", "66.0", "50.0", "1.32", "1.30 to 1.35"]
        assert "not pay at a concurrency of 8" in texts("#bench p")[0]
        assert texts("#bench .notice") == [HOSTILE]


@pytest.fixture
def slower(unbroken, tmp_path):
    """Half as many steps, each taking a minute, with a day's pause. Nothing was held out."""
    folder = shutil.copytree(unbroken.out, tmp_path / "slower")
    steps = [line for line in unbroken.lines if "loss" in line][:4]
    steps = [line | {"seconds": 60, "time": 86400 * (line["step"] > 2)} for line in steps]
    write_rows(folder / "metrics.jsonl", steps)
    config = (folder / "config.toml").read_text().replace("lr = 0.01", "lr = 0.5")
    config = config.replace("[train]", f"[train]\nfeatures_dir = '''{HOSTILE}'''")
    (folder / "config.toml").write_text(config.replace('loss = "dpace"', 'loss = "decay"'))
    return folder


def test_runs_side_by_side_in_a_browser(cli, eventful, slower, tmp_path):
    lines = [line | {"seconds": 15} if "loss" in line else line for line in eventful.lines]
    write_rows(eventful.out / "metrics.jsonl", lines)
    out = tmp_path / "pages/compared.html"
    done = cli("report", slower, eventful.out, "--out", out, "--json").json
    assert [(run["steps"], run["seconds"]) for run in done["runs"]] == [(4, 240), (9, 120)]
    assert done["settings"] == {
        "train.features_dir": [HOSTILE, None],
        "train.loss": ["decay", "dpace"],
        "train.lr": [0.5, 0.01],
    }
    with browsing(out) as tab:
        assert cells(tab, "#settings") == [
            ["Setting", "slower", eventful.out.name],
            ["train.features_dir", HOSTILE, "unset"],
            ["train.loss", "decay", "dpace"],
            ["train.lr", "0.5", "0.01"],
        ]
        assert [row[:3] + row[4:5] for row in cells(tab, "#runs")[1:]] == [
            ["slower", "finished", "\N{EN DASH}", "\N{EN DASH}"],
            [eventful.out.name, "finished", "2.25", "1.32 in vLLM, 1 at once"],
        ]
        (notice,) = tab.locator(".unlike").all_text_contents()
        assert "losses" in notice and notice.endswith("train.loss.")

        def of_lines(label, script):
            return tab.locator(f"svg[aria-label='{label}'] polyline").evaluate_all(script)

        ends = "lines => lines.map(line => ([...line.points].at(-1).x - 44) / 400)"
        assert of_lines("Loss, by step", ends) == pytest.approx([4 / 9, 8 / 9], abs=0.01)
        assert of_lines("Loss, by time", ends) == pytest.approx([1, 0.5], abs=0.01)
        assert of_lines("Acceptance length, by time", ends) == pytest.approx([0.5], abs=0.01)
        colours = "lines => lines.map(line => getComputedStyle(line).stroke)"
        first, second = of_lines("Loss, by step", colours)
        assert first != second and of_lines("Acceptance length, by step", colours) == [second]


def test_a_released_run_beside_a_new_one_of_the_same_name_that_has_no_step(cli, run, tmp_path):
    old = shutil.copytree(FIXTURES / "finished", tmp_path / "old/run")
    new = shutil.copytree(run.out, tmp_path / "new/run")
    (new / "metrics.jsonl").unlink()
    out = tmp_path / "compared.html"
    settings = cli("report", old, new, "--out", out, "--json").json["settings"]
    assert settings["drafter.kind"] == ["dflash", "dflash2"]
    assert all(settings["the data's checksum"])
    html = out.read_text()
    assert all(text in html for text in (">old/run<", ">new/run<", "losses may not"))


def test_out_replaces_only_a_report(cli, run, slower, tmp_path):
    out, theirs = tmp_path / "page.html", tmp_path / "theirs.html"
    theirs.write_text("<title>mine</title>")
    for runs in ([run.out], [run.out, slower], [run.out]):
        assert cli("report", *runs, "--out", out, "--json").json["report"] == str(out)
        assert ("side by side" in out.read_text()) == (len(runs) > 1)
        for taken in (theirs, tmp_path):
            assert cli("report", *runs, "--out", taken).status == 2
    assert theirs.read_text() == "<title>mine</title>" and not (run.out / "report.html").exists()
    for words, message in (
        ([run.out, slower], "pass --out"),
        ([slower, slower / "../slower", "--out", out], "is given twice"),
        ([slower, tmp_path, "--out", out], "is not a run's folder"),
    ):
        done = cli("report", *words)
        assert (done.status, message in done.err) == (2, True), done.err


def test_a_bench_with_no_baseline_claims_no_gain(run, page):
    assert 'id="bench"' not in page()[1]
    load = {"concurrency": 1, "acceptance_length": None, "tokens_per_second": 9.0}
    load |= {"tokens_per_second_range": [9.0, 9.0]}
    about = {"server": "SGLang", "date": "2026-01-02", "prompts": 4, "temperature": 0.0}
    save_bench(run.out, Bench(**load, **about, loads=[Load(**load)]))
    assert "no speed-up was measured" in page()[1]


def test_the_figures_are_the_runs_own_and_nothing_else_changes(run, page):
    before = contents(run.out)
    steps = [line for line in run.lines if "loss" in line]
    rate = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    figures, html = page()
    assert figures == {
        "report": str(run.out / "report.html"),
        "status": "finished",
        "steps": 8,
        "loss": pytest.approx(sum(run.losses) / 8),
        "acceptance_length": None,
        "tokens_per_second": pytest.approx(rate),
        "cache": "off",
    }
    assert "data.holdout is 0" in html and "-layer DFlash 2\n" in html
    (run.out / "report.html").unlink()
    assert contents(run.out) == before


def test_a_live_run_and_a_killed_one(run, page):
    (run.out / "summary.json").unlink()
    shutil.rmtree(run.out / "drafter")
    with (run.out / "metrics.jsonl").open("a") as file:
        file.write('{"step":9,"epoch":1,"lo')
    with RunFolder(run.out).locked():
        figures, html = page()
        assert (figures["status"], figures["steps"]) == ("running", 8)
        assert "appears when the run finishes" in html
        (run.out / "metrics.jsonl").unlink()
        assert page()[0]["steps"] == 0
    assert page()[0]["status"] == "killed"


@pytest.mark.parametrize("status", ["interrupted", "failed"])
def test_a_run_that_ended_before_its_second_step(run, page, status):
    change(run.out / "summary.json", status=status, seconds_to_first_step=None)
    write_rows(run.out / "metrics.jsonl", run.lines[:2])
    figures, html = page()
    assert (figures["status"], figures["steps"], "<circle" in html) == (status, 1, True)


def test_an_error_that_quotes_a_row_is_shown_by_its_place_alone(run, page):
    error = "chats.jsonl, line 1,207: the chat template refuses 'My\nsecret'"
    change(run.out / "summary.json", status="failed", error=error)
    assert "line 1,207 was refused" in (html := page()[1]) and "secret" not in html


def test_a_long_run_makes_a_small_page_that_keeps_its_trouble(run, page):
    first = next(line for line in run.lines if "loss" in line)
    lines = [first | {"step": step} for step in range(1, 100_001)]
    lines += [event("checkpoint", n, of_step=n, error=None) for n in range(100, 100_001, 100)]
    lines += [event("checkpoint", 7, of_step=7, error="No space"), event("start", 0, cache="hit")]
    lines += [run.events("monitor")[0] | {"after_step": n} for n in range(10, 100_001, 10)]
    write_rows(run.out / "metrics.jsonl", lines)
    figures, html = page()
    assert figures["steps"] == 100_000 and len(html) < 100_000
    assert all(text in html for text in ("Started", "No space", "902 more", ">100k<"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "is not a run's folder"),
        ("config.toml", None, "cannot read"),
        ("config.toml", b"[", "config.toml is damaged"),
        ("summary.json", b"{", "summary.json is damaged"),
        ("sample.json", b'{"format": 1}', "sample.json is damaged"),
        ("sample.json", b'{"format": 2}', "has format 2; upgrade"),
        ("metrics.jsonl", b'{"step": 1, "loss": "low"}', "not as training left it"),
    ],
)
def test_a_folder_that_cannot_be_read_is_named(cli, run, name, content, message):
    (run.out / name).unlink(missing_ok=True)
    if content:
        (run.out / name).write_bytes(content)
    done = cli("report", run.out, "--sample")
    assert (done.status, message in done.err) == (2, True), done.err


def test_a_run_that_has_not_begun_training_says_so(cli, tmp_path):
    with RunFolder(tmp_path).locked():
        assert "still preparing its data" in cli("report", tmp_path).err
