"""`export`: a drafter as a folder (`folder`), as a GGUF file (`gguf_file`) or on the `hub`."""

from asyncdflash.export.folder import Diverged, Exported, export

__all__ = ["Diverged", "Exported", "export"]
