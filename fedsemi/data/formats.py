"""The one way in for tables. A file's suffix names its format, and any other is CSV or its like."""

import csv
from pathlib import Path

import pyarrow as pa

from fedsemi.core.errors import InputError
from fedsemi.data.delimited import read_delimited
from fedsemi.data.header import Wanted
from fedsemi.data.limits import check_file, check_values
from fedsemi.data.records import from_records
from fedsemi.data.table import Table, from_arrow
from fedsemi.data.text import read_json


def read_table(path: Path, wanted: Wanted, header: bool = True) -> Table:
    """The header is the first row that has the wanted columns. Without one, they are called 1, 2, and so on."""
    check_file(path)
    try:
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _read_parquet(path)
            case ".json" | ".jsonl" | ".ndjson":
                return from_records(read_json(path), str(path))
            case ".xlsx" | ".xlsm":
                from fedsemi.data.workbook import read_workbook

                return read_workbook(path, wanted, header)
            case _:
                return read_delimited(path, wanted, header)
    except (pa.ArrowException, csv.Error, OSError) as error:
        raise InputError(f"{path} cannot be read as a table: {error!s:.200}. Export it again.") from None


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        check_values(file.metadata.num_rows, file.metadata.num_columns, path)
        return from_arrow(file.read(), str(path))
