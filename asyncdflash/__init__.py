"""Train DFlash speculative-decoding drafters in one process.

The public Python API is what `__all__` lists, here and in `asyncdflash.api`. Every other module is
internal.
"""

__all__ = ["make_compile_flags_thread_local"]


def make_compile_flags_thread_local() -> list[str]:
    """Stop one thread's `torch.compile` or FX trace from breaking the other threads.

    Call it once, before threads start. Returns the names of the flags that this torch needed
    patched; calling it again is harmless. See docs/cache.md.
    """
    # Imported here so that importing the package does not import torch.
    from asyncdflash.compile.flags import patch

    return patch()
