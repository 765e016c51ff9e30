"""Parquet and netCDF files, whose rows keep their labels."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import xarray

from jdsim.core.row_labels import is_default
from jdsim.core.sources import Source
from jdsim.io.readers import Contents, Unsupported, pass_over, stored
from jdsim.io.table_columns import Choices, feature_columns, is_id, row_labels


def read_netcdf(path: Path) -> Contents:
    def opened() -> xarray.Dataset:
        return xarray.open_dataset(path, decode_times=False, decode_timedelta=False)

    def read(name: Hashable) -> xarray.DataArray:
        with opened() as file:
            return file[name].load()

    with opened() as file:
        found = {str(name): stored(partial(read, name), one) for name, one in file.items()}
    # This is what xarray calls a DataArray that has no name.
    return found.get("__xarray_dataarray_variable__", found)


def read_parquet(path: Path, choices: Choices) -> Contents:
    """A column of lists is a layer. Where there is none, the columns of numbers together are."""
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise Unsupported("that needs pyarrow. Install jdsim's extra [data].") from None

    def holds_numbers(kind: pyarrow.DataType) -> bool:
        if hasattr(kind, "value_field"):
            return holds_numbers(kind.value_type)
        checks = pyarrow.types.is_floating, pyarrow.types.is_integer, pyarrow.types.is_boolean
        return any(check(kind) for check in checks)

    schema, names = pyarrow.parquet.read_schema(path), choices.names
    if missing := [name for name in names if name not in schema.names]:
        raise Unsupported(f"it has no column {missing[0]!r}. Its columns are {schema.names}.")
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = [field for field in schema if field.name not in index_columns]
    numeric = [f for f in fields if holds_numbers(f.type) and (f.name in names or not names)]
    lists = [f.name for f in numeric if hasattr(f.type, "value_field")]

    def columns(wanted: list[str]) -> pandas.DataFrame:
        return pyarrow.parquet.read_pandas(path, columns=wanted).to_pandas().rename(columns=str)

    if not (kept := lists):
        if not (titles := [f.name for f in numeric]):
            raise Unsupported("it has no column of numbers, or of lists of numbers.")
        is_flag = np.array([pyarrow.types.is_boolean(f.type) for f in numeric])
        values = columns(titles)[titles].to_numpy(np.float64)
        found = feature_columns(titles, values, np.zeros_like(is_flag), is_flag, choices)
        kept = [titles[i] for i in found]
    others = [f for f in fields if f.name not in kept]
    pass_over(path, "other columns", [f.name for f in others if not names or f.name in names])
    ids = [f.name for f in others if is_id(f.name) or str(f.type).endswith("string")]

    def read(wanted: list[str]) -> pandas.DataFrame:
        table = columns([*wanted, *ids])
        given = [(name, list(map(str, table[name]))) for name in ids]
        if not is_default(table.index):
            given.insert(0, ("id" if any(table.index.names) else "", list(map(str, table.index))))
        values = _stacked(table[wanted[0]]) if lists else table[wanted].to_numpy(np.float64)
        return pandas.DataFrame(values, row_labels(given))

    def layer(wanted: list[str]) -> Source:
        return stored(partial(read, wanted), read(wanted))

    return {name: layer([name]) for name in lists} if lists[1:] else layer(kept)


def _stacked(column: pandas.Series) -> np.ndarray:
    """Each list, flattened, as a row."""

    def flat(cell: np.ndarray | None) -> np.ndarray:
        if cell is None or not len(cell):
            return np.zeros(0)
        return np.concatenate(list(map(flat, cell))) if cell.dtype == object else cell

    rows = list(map(flat, column))
    if odd := next((i for i, row in enumerate(rows) if len(row) != len(rows[0])), None):
        raise Unsupported(
            f"column {column.name} has {len(rows[0])} numbers in row 0 and {len(rows[odd])} in row "
            f"{odd}. Pool each example to one length."
        )
    return np.stack(rows)
