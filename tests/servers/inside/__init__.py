"""What runs beside a server's code, in a process of its own. It imports nothing of ours."""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import traceback
from unittest.mock import MagicMock


def answer(*functions):
    """Call these functions as each line of stdin asks, and reply on a descriptor of our own."""
    named = {function.__name__: function for function in functions}
    with os.fdopen(int(sys.argv[1]), "w") as replies:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            try:
                reply = {"result": named[name](*arguments)}
            except (Exception, SystemExit):  # A parser refuses by exiting.
                reply = {"error": traceback.format_exc()}
            print(json.dumps(reply), file=replies, flush=True)


class Hollow(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that a server imports, but needs only for images or on a GPU."""

    def __init__(self, *packages):
        self.packages = packages
        # transformers must go on believing that they are absent, and it remembers its first look.
        import transformers  # noqa: F401

        sys.meta_path.append(self)

    def find_spec(self, name, path, target=None):
        ours = name.partition(".")[0] in self.packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name)

        module.__getattr__ = member
