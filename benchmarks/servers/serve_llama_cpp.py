"""Serve a GGUF file on loopback, perhaps with another chat template, until standard input closes.

The address is the first line of standard output.
"""

import sys
from pathlib import Path

import xllamacpp


def main(model: str, template: str | None = None) -> None:
    params = xllamacpp.CommonParams()
    params.hostnames, params.offline, params.ui = ["127.0.0.1"], True, False
    params.n_ctx, params.n_parallel, params.model.path = 1024, 1, model
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    if template:
        params.chat_template = Path(template).read_text()
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
