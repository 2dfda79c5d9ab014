#!/usr/bin/env bash
# Run a drafter in vLLM and llama.cpp on this CPU, and compare them with plain decoding and `eval`.
set -euo pipefail

if [[ $# -ne 1 || ! -d $1 ]]; then
    echo "usage: $0 DRAFTER_FOLDER" >&2
    exit 2
fi
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
tools=$root/.tools
source "$here/install.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Servers are talkative, so a log is shown only if its step fails.
quietly() {
    echo "$1" >&2
    "${@:2}" >"$work/log" 2>&1 || {
        tail -n 60 "$work/log" >&2
        exit 1
    }
}

tail -n "${PROMPTS:-8}" "$root/configs/quickstart/prompts.jsonl" >"$work/prompts.jsonl"
quietly "Decoding plainly, and with eval" "$python" "$here/reference.py" "$1" "$work"
# The converter needs torch, transformers and sentencepiece, which vLLM's environment has.
quietly "Running llama.cpp" "$python" "$here/run_llama_cpp.py" "$work" "$llama" "$vllm/bin/python"
"$python" "$here/judge.py" "$work" llama.cpp
if ! grep -qs '"DFlashDraftModel"' "$1/config.json" "$1/drafter/config.json"; then
    echo "vLLM (not run): every kind but DFlash needs its V2 model runner, which the CPU build lacks"
elif grep -qE "enable-lora|asyncdflash merge" "$work/job.json"; then
    echo "vLLM (not run): this script gives it only whole models"
else
    quietly "Running vLLM" "$vllm/bin/python" "$here/run_vllm.py" "$work"
    "$python" "$here/judge.py" "$work" vLLM
fi
