"""One layer as a table in text: a row for each example, and a column for each feature."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from jaxtyping import Float

from jdsim.core.row_labels import is_count
from jdsim.io.readers import Unsupported, pass_over
from jdsim.io.table_columns import Choices, feature_columns, is_id, row_labels
from jdsim.io.text_tables import (
    DECIMAL_COMMA,
    FLAGS,
    TextTable,
    UnclearHeader,
    holds_text,
    numbers_in,
    read_table,
)

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


def read_full_table(path: Path, header: bool | None, **options: Any) -> TextTable:
    """A table whose rows must stay in step with those of other files."""
    try:
        table = read_table(path, header, **options)
    except UnclearHeader as error:
        raise Unsupported(
            f"{error} Pass header=True or header=False, which on the command line are --header and "
            "--no-header."
        ) from None
    # A blank line is an empty cell only in a table of one column.
    if empty := [line for line, row in table.empty.items() if row or table.cells.shape[1] == 1]:
        raise Unsupported(
            f"line {empty[0]} is an empty row, and skipping it would shift the examples after it. "
            "Fill it in, or delete that example from every file."
        )
    return table


def read_layer(path: Path, choices: Choices) -> pandas.DataFrame:
    """The columns that are features, with the ids as index if there are any."""
    table, has_header, _ = read_full_table(path, choices.header, of_numbers=True)
    table = table.loc[:, (table != "").any().to_numpy()]
    cells, lines = table.to_numpy(object), list(table.index)
    if choices.header is None and not has_header and cells.shape[1] == 2:
        _refuse_lone_decimals(path, lines)
    names = list(table.columns) if has_header else [str(i + 1) for i in range(cells.shape[1])]
    values, is_number = numbers_in(cells)
    is_text = holds_text(cells, is_number)
    is_flag = np.array([cell.lower() in FLAGS for cell in cells[0]])
    kept = feature_columns(names, values, is_text, is_flag, choices)
    if len(odd := np.argwhere(~is_number[:, kept])):
        row, column = odd[0, 0], kept[odd[0, 1]]
        raise Unsupported(
            f"line {lines[row]} has {cells[row, column]!r} in column {names[column]}, which is "
            "not a number such as 1234.5. Every row needs all its cells, under one header at most."
        )
    others = sorted(set(range(len(names))) - set(kept))
    _refuse_summary(values[:, kept], cells[:, others], lines)
    if not choices.names:
        pass_over(path, "columns of ids or labels", [names[i] or "the first" for i in others])
    ids = [i for i in others if is_text[i] or is_id(names[i])]
    index = row_labels([(names[i], list(cells[:, i])) for i in ids])
    # The header of a square table may label the same examples, as that of an RDM does.
    columns = [names[i] for i in kept]
    is_labelled = has_header and len(columns) == len(values) and not is_count(columns, starts=[0])
    is_labelled &= index is None or not set(columns).isdisjoint(map(str, index))
    return pandas.DataFrame(values[:, kept], index, columns if is_labelled else None)


def _refuse_lone_decimals(path: Path, lines: list[int]) -> None:
    text = path.read_text(encoding="utf-8-sig").split("\n")
    if all(re.fullmatch(DECIMAL_COMMA, text[line - 1].strip()) for line in lines):
        raise Unsupported(
            f"line {lines[-1]} has {text[lines[-1] - 1].strip()}, which could be two numbers, or "
            "one with a decimal comma. Write decimals with a point or, for two columns, pass "
            "header=False (--no-header), or header=True (--header) if the first row names them."
        )


def _refuse_summary(values: Float[np.ndarray, "n p"], labels: np.ndarray, lines: list[int]) -> None:
    """A spreadsheet may end in a few rows such as Total, Mean and SD."""
    for row in range(max(1, len(values) - 3), len(values)):
        above, word = values[:row], next(filter(_SUMMARY.fullmatch, labels[row]), None)
        # The word may also name an example.
        gaps = (abs(values[row] / count - above.mean(0)) for count in (1, row))
        if word and any(np.mean(gap <= 0.1 * above.std(0)) > 0.5 for gap in gaps):
            raise Unsupported(f"line {lines[row]} is a {word!r} row, and no example. Delete it.")
    with np.errstate(invalid="ignore"):
        is_sum = np.allclose(values[-1], values[:-1].sum(0), rtol=1e-4, atol=0)
    if is_sum and len(values) > 4 and np.count_nonzero(values[-1]) > 1:
        raise Unsupported(
            f"line {lines[-1]} is the total of the others, and no example. Delete it."
        )
