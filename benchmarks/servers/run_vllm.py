"""Decode job.json's prompts in vLLM, in this process, set up by the model card's command."""

import json
import os
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

# vLLM reads these on import. It reports nothing, and listens on loopback only.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def main(work: Path) -> None:
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    job = json.loads((work / "job.json").read_text())
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    card = parser.parse_args(shlex.split(job["commands"]["vLLM"])[1:])
    server = LLM(
        card.model_tag,
        speculative_config=card.speculative_config,
        dtype="float32",
        enforce_eager=True,
        max_model_len=1024,
        max_num_seqs=len(job["prompts"]),
        max_num_batched_tokens=1024,
        disable_log_stats=False,
    )
    replies = server.generate(
        [{"prompt_token_ids": prompt} for prompt in job["prompts"]],
        SamplingParams(temperature=0, max_tokens=job["new_tokens"]),
    )
    counters = {m.name: m.value for m in server.get_metrics() if hasattr(m, "value")}
    result = {
        "version": f"vllm-cpu {version('vllm-cpu')}",
        "outputs": [list(reply.outputs[0].token_ids) for reply in replies],
        "verifications": counters["vllm:spec_decode_num_drafts"],
        "accepted": counters["vllm:spec_decode_num_accepted_tokens"],
    }
    (work / "vLLM.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
