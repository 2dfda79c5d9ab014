"""The programs and files that compiling needs, checked before any long work."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing(cuda: bool) -> list[str]:
    """A sentence, with its cure, for each thing that Inductor, and on `cuda` Triton, would lack."""
    lacks = []
    # Each compiler is looked for as torch and Triton look for it.
    cxx = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(cxx):
        lacks.append(
            f"compiling needs a C++ compiler, and {cxx} was not found. Install one "
            "(apt-get install g++) or name it in CXX"
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.is_file():
        lacks.append(
            f"compiling needs Python's headers, and {header} does not exist. Install them "
            f"(apt-get install python{sysconfig.get_python_version()}-dev)"
        )
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if cuda and not any(map(shutil.which, names)):
        lacks.append(
            f"Triton needs a C compiler, and {names[0]} was not found. Install one "
            "(apt-get install gcc) or name it in CC"
        )
    if cuda and not importlib.util.find_spec("triton"):
        lacks.append(
            "compiling for a GPU needs Triton, which is not installed. Install torch's CUDA "
            "build again, with its dependencies"
        )
    return lacks
