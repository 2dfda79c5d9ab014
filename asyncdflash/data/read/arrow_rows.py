"""This module reads the rows of Parquet and Arrow files."""

from collections.abc import Iterator
from typing import Any

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.data.read.row import Row, table_rows


def arrow_rows(file: Any, start: bytes, name: str) -> Iterator[Row]:
    """Yield the rows of a Parquet file, Arrow file or Arrow stream that begins with `start`."""
    import pyarrow
    import pyarrow.parquet

    try:
        if start.startswith(b"PAR1"):
            # Buffered and in small batches, so that a huge row group is never in memory whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(256, use_threads=False)
        elif start.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        slices = (one.slice(at, 256) for one in batches for at in range(0, len(one), 256))
        yield from table_rows(name, (value for one in slices for value in one.to_pylist()))
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {name}: it is damaged ({first_line(error)})") from None
