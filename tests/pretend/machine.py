"""Building the pretend driver, and starting commands on it.

python -m tests.pretend.machine COMMAND...    with the Python that has a CUDA 13 build of torch
"""

import functools
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import filelock
import orjson

SOURCE = Path(__file__).with_name("driver.cpp")
ROOT = SOURCE.parents[2]
SITE = Path(sysconfig.get_path("purelib"))
# NVIDIA's wheels hold the runtime's headers, and Triton's holds the few that those include.
HEADERS = SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"


def can_pretend():
    """Whether this Python has the build of torch that the driver is written for."""
    return all(folder.is_dir() for folder in HEADERS)


def environment(cards=1, source=ROOT, **variables):
    """The variables of a process that sees this many pretend cards, and asks no hub."""
    folder = str(_built())
    return os.environ | {
        # What is compiled here has zeros for some constants. This name goes into a bundle's key,
        # so that no real card takes it.
        "TORCHINDUCTOR_PRETEND_CARDS": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(str(source / name) for name in (".", "cache", "cli")),
        "LD_PRELOAD": f"{folder}/libcuda.so.1",
        "LD_LIBRARY_PATH": folder,
        "TRITON_LIBCUDA_PATH": folder,
        "HF_HUB_OFFLINE": "1",
        "FAKE_GPUS": str(cards),
        **{name: str(value) for name, value in variables.items()},
    }


def rehearse(arguments, *options, launcher=(), **machine):
    """Run a command under rehearse.py. Returns its report of each step, and what was printed."""
    with tempfile.NamedTemporaryFile() as report:
        script = [SOURCE.with_name("rehearse.py"), report.name, *options, "--", *arguments]
        command = [sys.executable, *launcher, *map(str, script)]
        done = subprocess.run(command, env=environment(**machine), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return [orjson.loads(line) for line in report], done.stderr


@functools.cache
def _built():
    """The folder of the library, inside this Python's environment."""
    folder = Path(sys.prefix, "pretend", hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12])
    folder.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.parent / "lock"):
        if not folder.exists():
            scratch = Path(tempfile.mkdtemp(dir=folder.parent))
            _build(scratch)
            scratch.rename(folder)
    return folder


def _build(folder):
    def run(*command):
        return subprocess.check_output(command, cwd=folder, text=True)

    run("g++", "-std=c++17", "-O1", "-fPIC", *(f"-I{path}" for path in HEADERS), "-c", SOURCE)
    written = set(run("nm", "--defined-only", "--just-symbols", "driver.o").split())
    libraries = SITE / "torch/lib"
    linked = run("nm", "-D", "--undefined-only", "--just-symbols", *libraries.glob("*.so"))
    by_name = run("strings", "-a", libraries / "libc10_cuda.so")
    declared = re.findall(r"CUDAAPI +(cu\w+)", (HEADERS[0] / "cuda.h").read_text())
    wanted = {
        *re.findall(r"^(?:_*cuda[A-Z]|cu[A-Z]|cublas|nccl)\w*", linked, re.M),
        *re.findall(r"^(?:nvml|cu)[A-Z]\w+$", by_name, re.M),
        *(name for name in declared if not re.search(r"_v\d|_pt", name)),
        *re.findall(r'"(nvml[A-Z]\w+)"', (SITE / "pynvml.py").read_text()),
        *("nvmlInit", "nvmlInit_v2"),
        *("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetGpuFabricInfoV"),
    }
    # Every entry point that the driver leaves out succeeds, and is counted.
    stubs = [f'int {name}() {{ fake_unknown("{name}"); return 0; }}' for name in wanted - written]
    (folder / "stubs.c").write_text("\n".join(["void fake_unknown(const char*);", *stubs]))
    run("gcc", "-fPIC", "-c", "stubs.c")
    run("g++", "-shared", "-Wl,-soname,libcuda.so.1", "driver.o", "stubs.o", "-o", "libcuda.so.1")
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcuda.so.1")


if __name__ == "__main__":
    if not can_pretend():
        sys.exit(f"{sys.executable} has no CUDA 13 build of torch; `make test-pretend` makes one")
    os.execvpe(sys.argv[1], sys.argv[1:], environment(os.environ.get("FAKE_GPUS", 1)))
