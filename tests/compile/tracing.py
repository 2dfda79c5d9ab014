"""Regions that trace and guard as the real ones do, but generate no kernels."""

import pickle

import torch
from torch._dynamo.aot_compile_types import SerializableCallable

from asyncdflash.compile import graphs


def without_kernels(monkeypatch, backend="aot_eager"):
    """Such graphs cannot be pickled whole, so their code stays in this process."""
    codes = []

    def compile_with_backend(graph, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False, force_autograd_cache=False):
            codes.append(torch._dynamo.lookup_backend(backend)(graph, inputs))
        return _Kept(len(codes) - 1)

    monkeypatch.setattr(_Kept, "codes", codes)
    monkeypatch.setattr(graphs, "inductor", compile_with_backend)


class _Kept(SerializableCallable):
    codes = None

    def __init__(self, index):
        self.index = index

    @classmethod
    def serialize_compile_artifacts(cls, kept):
        return pickle.dumps(kept.index)

    @classmethod
    def deserialize_compile_artifacts(cls, content):
        return cls(pickle.loads(content))

    def __call__(self, *arguments):
        return self.codes[self.index](*arguments)
