"""Reads the rows of a user's data: a JSONL, CSV or Parquet file, or a dataset on the Hugging Face Hub."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError
from pydantic_core import from_json

from t2spo_ray.errors import DataError

T = TypeVar("T")
Row = dict[str, Any]

DATASET = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
"""`OWNER/NAME[:CONFIG[:SPLIT]]`"""
BATCH_ROWS = 4096
MAX_CELL_CHARS = 1 << 24


def read_rows(key: str, source: str, convert: Callable[[Row], T], split: str = "train") -> list[T]:
    """What `convert` makes of each row. A `ValueError` from it, or a row that cannot be read, is refused by its number.

    `key` is the setting that names the source, and `split` a dataset's split if the source names none.
    """
    reader = _Reader(source, split)
    try:
        found = [convert(row) for row in reader.rows()]
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise DataError(f"{key}: {reader.place}: {fault}") from None
    except UnicodeError as error:
        raise DataError(f"{key}: {source} is not UTF-8 text. Save it as that") from error
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        fault = re.sub(r"at line \d+ column", "at column", str(error))  # the JSON parser sees one line at a time
        raise DataError(f"{key}: {reader.place}: {fault}") from error
    if not found:
        raise DataError(f"{key}: {source} has no rows")
    return found


class _Reader:
    """One pass over a source, which knows the place that it has reached."""

    def __init__(self, source: str, split: str) -> None:
        self._source = source
        self._path = Path(source).expanduser()
        self._split = split
        self._unit = "line"
        self._number = 0

    @property
    def place(self) -> str:
        return f"{self._source}, {self._unit} {self._number}" if self._number else self._source

    def rows(self) -> Iterator[Row]:
        match self._path.suffix.lower():
            case ".jsonl":
                return self._json_lines()
            case ".csv":
                return self._csv()
            case ".parquet":
                return self._batches(pq.ParquetFile(self._path).iter_batches(BATCH_ROWS))
        dataset = DATASET.fullmatch(self._source)
        if not dataset or self._path.is_file():
            raise ValueError("name a .jsonl, .csv or .parquet file, or a dataset as OWNER/NAME[:CONFIG[:SPLIT]]")
        try:
            from datasets import load_dataset
        except ImportError:
            raise ValueError("a dataset of the Hub needs `pip install datasets`") from None
        name, config, split = dataset.groups()
        table = load_dataset(name, config or None, split=split or self._split).data.table
        return self._batches(table.to_batches(BATCH_ROWS))

    def _json_lines(self) -> Iterator[Row]:
        with self._path.open(encoding="utf-8-sig") as lines:
            for line in lines:
                self._number += 1
                if line.strip():
                    row = from_json(line)
                    if not isinstance(row, dict):
                        raise ValueError("each line must be one JSON object")
                    yield row

    def _csv(self) -> Iterator[Row]:
        """Every cell stays text, since `007` and `1e5` may be answers."""
        csv.field_size_limit(MAX_CELL_CHARS)
        with self._path.open(encoding="utf-8-sig") as lines:
            records = csv.reader(lines, strict=True, skipinitialspace=True)
            names: list[str] = []
            self._number = 1
            for cells in records:
                if not names:
                    names = _column_names(cells)
                elif "".join(cells).strip():
                    if names[0] and not any(names[1:]) and "".join(cells[1:]).strip():
                        raise ValueError(f"its header names only {names[0]!r}. Remove any title above the header")
                    if len(cells) != len(names):
                        raise ValueError(f"it has {len(cells)} cells, and the header has {len(names)}")
                    row = dict(zip(names, cells, strict=True))
                    row.pop("", None)
                    yield row
                self._number = records.line_num + 1

    def _batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
        self._unit = "row"
        for batch in batches:
            nested = [field for field in batch.schema if pa.types.is_nested(field.type) or _is_json(field.type)]
            for row in batch.to_pylist():
                self._number += 1
                for field in nested:
                    row[field.name] = _as_written(row[field.name], field.type)
                yield row


def _column_names(cells: list[str]) -> list[str]:
    """The names in a CSV file's header. A blank line has none."""
    names = [cell.strip() for cell in cells]
    if len(names) == 1 and re.search(r"[;\t|]", names[0]):
        raise ValueError("its columns must be separated by commas")
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise ValueError(f"two columns are named {repeated[0]!r}")
    return names if any(names) else []


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """A cell as it was before Arrow stored it.

    Arrow gives all rows the keys that any row has, as nulls. Values of mixed types are stored as JSON text.
    """
    if value is None:
        return None
    if _is_json(kind):
        return from_json(value)
    if pa.types.is_struct(kind):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    return [_as_written(item, kind.value_type) for item in value] if pa.types.is_nested(kind) else value


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
