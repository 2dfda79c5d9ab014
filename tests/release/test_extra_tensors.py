import orjson
import safetensors.torch
import torch

from tests.release import surface


def test_a_released_run_resumes_on_a_target_with_a_tensor_that_nothing_reads(cli, copy):
    path, record = copy / "target/model.safetensors", copy / "stopped/run.json"
    tensors = safetensors.torch.load(path.read_bytes()) | {"v_head.weight": torch.ones(1, 4)}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    # The fixture's fingerprint is of the weights without that tensor.
    values = orjson.loads(record.read_bytes())
    del values["identity"]["target.model: weights"]
    record.write_bytes(orjson.dumps(values))
    assert cli(*surface.STOPPED, "--out", "stopped", "--json").json["status"] == "finished"
    new = cli(*surface.STOPPED, "--out", "new")
    assert (new.status, "v_head" in new.err) == (2, True)
