"""`export --out FILE.gguf`. `test_servers.py` has the tests against llama.cpp itself."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import orjson
import pytest
from gguf import GGMLQuantizationType as Type

from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from tests.runs import Run, chat, write_rows
from tests.targets import SIZES, tiny_tokenizer

HEAD = np.random.default_rng(0).normal(size=(264, 32)).astype(np.float32)


def write_target(path, tokens=None, tensors=None, **keys):
    """The keys of the tiny target's GGUF file, and its embedding in Q8_0."""
    known = tiny_tokenizer().convert_ids_to_tokens(range(260))
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in ({"embedding_length": 32, "block_count": 4} | keys).items():
        writer.add_key_value(f"llama.{key}", value, gguf.GGUFValueType.get_type(value))
    whole = [*known, *(f"[PAD{n}]" for n in range(260, SIZES["vocab_size"]))]
    writer.add_token_list(tokens(whole) if tokens else whole)
    writer.add_chat_template("the target's")
    writer.add_mask_token_id(0)
    for name, array in (tensors or {"token_embd.weight": HEAD}).items():
        writer.add_tensor(name, gguf.quants.quantize(array, Type.Q8_0), raw_dtype=Type.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """A file's keys, and its tensors, by name."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items()}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def values(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)


@pytest.fixture(scope="module")
def run(tiny_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    rows = [chat(f"QQQ {n}", "zzz yy x~") for n in range(8)]
    changes = {"drafter.kind": "dflash", "drafter.mlp_size": 48, "train.steps": 2}
    return Run(
        tiny_target, write_rows(folder / "chats.jsonl", rows), folder / "run", changes
    ).train()


@pytest.fixture
def export(cli, run, tmp_path):
    def call(*flags, source=run.out, out=tmp_path / "drafter.gguf", **target):
        file = write_target(tmp_path / "target.gguf", **target)
        return cli("export", source, "--out", out, "--target-gguf", file, *flags)

    return call


@pytest.mark.parametrize("causal", [False, True, None])
def test_causal_blocks_are_written_or_else_refused(export, run, tmp_path, causal):
    saved = load_drafter(str(run.out))
    spec = replace(saved.spec, windows=(16, None), causal=causal)
    save_drafter(tmp_path / "theirs", spec, saved.weights, saved.target)
    done = export("--json", source=tmp_path / "theirs")
    if causal is None:
        assert done.status == 2 and "drafter.causal=false" in done.err
    else:
        assert read(done.json["drafter"])[0]["dflash.attention.causal"] == causal


def test_a_run_and_its_drafter_give_the_same_file_with_the_targets_tokenizer(export, run, tmp_path):
    done = export("--json").json
    assert done["step"] == 2 and str(tmp_path / "drafter.gguf") in done["serve"]["llama.cpp"]
    assert export(source=run.out / "drafter", out=tmp_path / "new/other.gguf").status == 0
    assert (tmp_path / "new/other.gguf").read_bytes() == (tmp_path / "drafter.gguf").read_bytes()
    (keys, tensors), saved = read(done["drafter"]), load_drafter(str(run.out))
    theirs = read(tmp_path / "target.gguf")[0]
    assert all(
        keys[key] == theirs[key] for key in ("tokenizer.ggml.tokens", "tokenizer.chat_template")
    )
    assert keys["tokenizer.ggml.mask_token_id"] == saved.spec.mask_token_id != 0
    assert keys["dflash.target_layers"] == [index + 1 for index in saved.spec.target_layers]
    assert "dflash.rope.dimension_sections" not in keys and len(tensors) == len(saved.weights)
    assert np.array_equal(tensors["fc.weight"].data, saved.weights["fc.weight"].half())
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["other.gguf"]


def test_q8_0_names_the_matrices_that_it_cannot_hold(export, tmp_path):
    done = export("--quantize", "Q8_0")
    assert done.status == 0 and "blk.0.ffn_down.weight" in done.err
    for name, tensor in read(tmp_path / "drafter.gguf")[1].items():
        expected = Type.F32 if "norm" in name else Type.F16 if "down" in name else Type.Q8_0
        assert tensor.tensor_type == expected, name


def test_a_target_with_m_rope_and_extra_layers_for_its_own_drafts(export, tmp_path):
    keys = {"rope.dimension_sections": [1, 1, 0, 0], "block_count": 5, "nextn_predict_layers": 1}
    assert export(**keys).status == 0
    assert read(tmp_path / "drafter.gguf")[0]["dflash.rope.dimension_sections"] == [8, 0, 0, 0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"embedding_length": 64}, "its width is 64, not 32"),
        ({"block_count": 6}, "its number of layers is 6, not 4"),
        ({"tokens": lambda all: all[:-1]}, "its vocabulary size is 263, not 264"),
        ({"tokens": lambda all: [*all[:4], all[5], all[4], *all[6:]]}, "its token 4 is '\"'"),
        ({"target_layers": [1]}, "not a target with a tokenizer"),
        ({"tokens": lambda _: []}, "not a target with a tokenizer"),
    ],
)
def test_a_target_that_does_not_match_is_refused(export, tmp_path, change, said):
    done = export(**change)
    assert done.status == 2 and said in done.err and not (tmp_path / "drafter.gguf").exists()


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, -100, None])
def test_a_target_that_is_cut_short_or_missing_is_refused(cli, run, tmp_path, kept):
    whole, file = write_target(tmp_path / "whole.gguf"), tmp_path / "target.gguf"
    if kept is not None:
        file.write_bytes(whole.read_bytes()[:kept])
    done = cli("export", run.out, "--out", tmp_path / "drafter.gguf", "--target-gguf", file)
    assert done.status == 2 and f"cannot read {file}" in done.err


def test_a_target_whose_tokenizer_is_gone_is_checked_by_its_sizes(export, run, tmp_path):
    folder = shutil.copytree(run.out / "drafter", tmp_path / "drafter")
    config = orjson.loads((folder / "config.json").read_bytes())
    for ours in ({"format": 1}, {"format": 1, "target": str(tmp_path / "gone")}):
        (folder / "config.json").write_bytes(orjson.dumps(config | {"asyncdflash": ours}))
        done = export(source=folder)
        assert done.status == 0 and "checking only the sizes" in done.err


def test_only_our_own_file_is_replaced(export, tmp_path):
    assert export().status == export("--quantize", "q8_0").status == 0
    theirs = write_target(tmp_path / "theirs.gguf")
    before = theirs.read_bytes()
    for out in (theirs, tmp_path / "target.gguf"):
        done = export(out=out)
        assert done.status == 2 and "another --out" in done.err and out.read_bytes() == before
    (tmp_path / "folder.gguf").mkdir()
    assert export(out=tmp_path / "folder.gguf").status == 2


def test_a_full_disk_leaves_the_old_file(export, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    assert export().status == 0
    before = (tmp_path / "drafter.gguf").read_bytes()
    target = write_target(tmp_path / "kept.gguf")
    monkeypatch.setattr(f"{__name__}.write_target", lambda _: target)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", full)
    done = export("--quantize", "q8_0")
    assert done.status == 1 and "No space left" in done.err
    assert (tmp_path / "drafter.gguf").read_bytes() == before and not [*tmp_path.glob(".*")]


@pytest.mark.parametrize("tied", [True, False])
def test_a_draft_vocabulary_has_the_answers_tokens_and_their_rows(export, run, tmp_path, tied):
    tensors = (
        {"token_embd.weight": HEAD} if tied else {"token_embd.weight": -HEAD, "output.weight": HEAD}
    )
    assert export("--draft-vocab", 64, source=run.out / "drafter", tensors=tensors).status == 0
    found = read(tmp_path / "drafter.gguf")[1]
    answered = {*tiny_tokenizer()("zzz yy x~<|end|>")["input_ids"]}
    lowest = [token for token in range(264) if token not in answered][: 64 - len(answered)]
    assert found["d2t"].data.tolist() == sorted([*answered, *lowest]) and max(answered) > 64
    assert np.allclose(values(found["output.weight"]), HEAD[found["d2t"].data], atol=0.02)


def test_a_draft_vocabularys_coverage_is_that_of_new_answers(export, run, tmp_path):
    assert "is not known" in export("--draft-vocab", 64).out
    measured = run.but({"data.holdout": 2}, tmp_path / "run").train()
    done = export("--draft-vocab", 64, "--json", source=measured.out)
    chosen = {*read(tmp_path / "drafter.gguf")[1]["d2t"].data.tolist()}
    answers = orjson.loads((measured.out / "holdout.json").read_bytes())["answers"]
    inside = [token in chosen for answer in answers for token in answer]
    assert done.json["coverage"] == pytest.approx(np.mean(inside)) and np.mean(inside) < 0.9
    assert f"covers {np.mean(inside):.1%}" in done.json["findings"][-1] and "100" not in done.err


def test_a_draft_vocabulary_finds_data_that_a_run_names_by_a_relative_path(
    export, run, tmp_path, monkeypatch
):
    assert export("--draft-vocab", 64).status == 0
    expected = (tmp_path / "drafter.gguf").read_bytes()
    folder = shutil.copytree(run.out, tmp_path / "project/runs/mine")
    config = (folder / "config.toml").read_text().replace(str(run.data), "data/*.jsonl")
    (folder / "config.toml").write_text(config)  # as the releases wrote it
    monkeypatch.chdir(tmp_path)
    done = export("--draft-vocab", 64, source=folder)
    assert done.status == 2 and f"Correct data.paths in {folder / 'config.toml'}" in done.err
    (tmp_path / "project/data").mkdir()
    shutil.copy(run.data, tmp_path / "project/data")
    assert export("--draft-vocab", 64, source=folder).status == 0
    assert (tmp_path / "drafter.gguf").read_bytes() == expected


def test_every_form_has_the_step_that_train_reported(cli, export, run, tmp_path, monkeypatch):
    scores = iter([1.0, 1.9, 1.2])
    monkeypatch.setattr("asyncdflash.training.holdout.acceptance_length", lambda _: next(scores, 1))
    fallen = run.but({"data.holdout": 2, "train.checkpoint_every": 1}, tmp_path / "run").train()
    assert (fallen.summary["best_step"], fallen.checkpoints) == (1, [1, 2])
    assert export("--json", source=fallen.out).json["step"] == 1
    words = "export", fallen.out, "--out", tmp_path / "drafter", "--json"
    assert cli(*words).json["acceptance_length"] == 1.9
    for path in (fallen.out / "drafter").iterdir():
        assert (tmp_path / "drafter" / path.name).read_bytes() == path.read_bytes()
    (fallen.out / "checkpoints/step-00000001/state.safetensors").write_bytes(b"damaged")
    done = cli(*words)
    assert done.json["step"] == 2 and "in place of the best" in done.err


def test_what_llama_cpp_cannot_load_is_refused(export, unbroken):
    done = export(source=unbroken.out)
    assert done.status == 2 and "at least 272 wide" in done.err


def test_flags_that_do_not_go_together_are_refused(cli, export, run, tmp_path):
    folder, file = ("--out", tmp_path / "drafter"), ("--out", tmp_path / "drafter.gguf")
    for flags, said in {
        (): "either --out",
        (*folder, "--hub", "a/b"): "either --out",
        (*folder, "--public"): "--public needs",
        (*folder, "--quantize", "f16"): "need --out FILE.gguf",
        (*folder, "--draft-vocab", 0): "need --out FILE.gguf",
        file: "needs --target-gguf",
    }.items():
        done = cli("export", run.out, *flags)
        assert done.status == 2 and said in done.err and not [*tmp_path.iterdir()]
    for size in (0, 100, 320):
        assert "multiple of 64 below 264" in export("--draft-vocab", size).err
    alone = shutil.copytree(run.out / "drafter", tmp_path / "alone")
    assert "name the run's folder" in export("--draft-vocab", 64, source=alone).err
    assert "--step needs a run's folder" in export("--step", 2, source=alone).err
