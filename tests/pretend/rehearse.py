"""The real command on the pretend cards, with the driver's counters read after every step.

python rehearse.py REPORT [--stop-after STEP] [--leave GIB] -- train ...

It adds a line of JSON to REPORT for each step.
"""

import argparse
import ctypes
import logging
import os
import sys
import time

import orjson

from asyncdflash import process
from asyncdflash_cli.main import main


class Counters(logging.Handler):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.driver, self.cpu_seconds = ctypes.PyDLL("libcuda.so.1"), 0.0
        self.driver.fake_take_counts.restype = ctypes.c_char_p

    def emit(self, record):
        if not hasattr(record, "step"):
            return
        import torch

        lines = self.driver.fake_take_counts().decode().splitlines()
        counts = {name: float(count) for name, count in (line.split("\t") for line in lines)}
        samples = (ctypes.c_long * 2)()
        self.driver.fake_profile(samples)
        now = time.process_time()
        seconds, self.cpu_seconds = now - self.cpu_seconds, now
        cards = range(torch.cuda.device_count())
        entry = {
            "step": record.step,
            "rank": int(os.environ.get("RANK", 0)),
            "counts": counts,
            "cpu_seconds": seconds,
            "gil_seconds": seconds * samples[1] / max(1, sum(samples)),
            "peak_allocated": [torch.cuda.max_memory_allocated(card) for card in cards],
            "peak_reserved": [torch.cuda.max_memory_reserved(card) for card in cards],
        }
        with open(self.options.report, "ab") as file:
            file.write(orjson.dumps(entry) + b"\n")
        if record.step == self.options.stop_after:
            os._exit(0)
        if record.step == 1 and self.options.leave:
            torch.cuda.empty_cache()
            free, _ = torch.cuda.mem_get_info(0)
            size = free - int(self.options.leave * 2**30)
            self.neighbour = torch.empty(size, dtype=torch.uint8, device="cuda:0")


def skip_first_weights():
    """They take half a minute of the host at full size, and no pretend kernel reads them."""
    process.set_up()
    import torch

    from asyncdflash.model.drafter import initial

    zero = torch.zeros(())
    initial.initial_weights = lambda spec, *_: {n: zero.expand(s) for n, s in spec.shapes().items()}
    initial.look_nearby = initial.copy_earlier = lambda *_: None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report")
    parser.add_argument("--stop-after", type=int, help="leave before any checkpoint is written")
    parser.add_argument("--leave", type=float, help="GiB of card 0 left free after the first step")
    split = sys.argv.index("--")
    options = parser.parse_args(sys.argv[1:split])
    del sys.argv[1 : split + 1]
    if options.stop_after:
        skip_first_weights()
    logging.getLogger("asyncdflash").addHandler(Counters(options))
    main()
