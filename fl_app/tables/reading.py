"""Finding table files, and reading them as people save them.

The `csv` module splits the text: unlike the dataframe readers, it knows each row's line and can
tell a short row, whose cells may have slipped a column, from one that ends in empty cells.
"""

import csv
import itertools
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fl_app.tables.numerals import read_numerals
from fl_app.tables.table import Table, TableError, folded
from strategies.updates import name_order

MAX_BYTES = 2 << 30
MAX_CELLS = 10**9
MAX_COLUMNS = 50_000

_TABLES = (".csv", ".tsv", ".parquet")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_SEPARATORS = ",;\t|"
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_HEADER_WITHIN = 50
_CELLS_AT_ONCE = 1 << 18
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)


def table_files(path: Path) -> list[Path]:
    """A file, or the tables in a folder, in the order of their clients' names."""
    if path.is_dir():
        visible = [file for file in path.iterdir() if not file.name.startswith((".", "~$"))]
        files = [file for file in visible if file.suffix.lower() in _TABLES]
        # A workbook that was never exported would be a site that silently takes no part.
        stems = {file.stem for file in files}
        files += [f for f in visible if f.suffix.lower() in _WORKBOOKS and f.stem not in stems]
        files += [f for f in visible if _packed(f) and Path(f.stem).stem not in stems]
        if not files:
            raise TableError(f"{path}: this folder has no .csv, .tsv or .parquet file")
    else:
        files = [path]
    for file in files:
        if not file.is_file():
            raise TableError(f"{file}: there is no such file")
        if file.suffix.lower() in _WORKBOOKS:
            raise TableError(f"{file}: a workbook cannot be read; save it as CSV UTF-8")
        if _packed(file):
            raise TableError(f"{file}: a compressed table cannot be read; unpack it")
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise TableError(
            f"{path}: {size:,} bytes is past the limit of {MAX_BYTES >> 30} GiB for tables; "
            "use a sample, or a task of your own that reads the rows as it needs them"
        )
    return sorted(files, key=lambda file: name_order(file.stem))


def read_tables(path: Path, expected: Collection[str]) -> list[Table]:
    """The tables at a path. The `expected` column names show which line is a file's header."""
    return [
        _read_parquet(file) if file.suffix.lower() == ".parquet" else _read_csv(file, expected)
        for file in table_files(path)
    ]


def _read_csv(path: Path, expected: Collection[str]) -> Table:
    lines = array("q")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            line, separator, header = _find_header(path, file, expected)
            _check_size(path, 0, len(header))
            rows = _rows(path, file, line, separator, len(header), lines)
            cells, texts = _coded(_flat_blocks(rows, len(header)), len(header))
    except UnicodeDecodeError:
        raise TableError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from None
    # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
    numerals = read_numerals(texts, point_is_usual=separator != ";")
    table = Table(path, tuple(header), cells, texts, numerals, np.asarray(lines))
    _check_last_row(table)
    return table


def _find_header(path: Path, file: TextIO, expected: Collection[str]) -> tuple[int, str, list[str]]:
    """The header that has the most expected names: its last line, its separator and its names."""
    wanted = {folded(name) for name in expected}
    top = list(itertools.islice(file, _HEADER_WITHIN))
    separators = [mark for mark in _SEPARATORS if mark == "," or any(mark in text for text in top)]
    best, found = (0, 0), None
    for above in range(len(top)):
        for separator in separators:
            # From this line on, since a name in quotes may wrap.
            reader = csv.reader(top[above:], delimiter=separator, skipinitialspace=True)
            try:
                cells = [cell.strip() for cell in next(reader)]
            except csv.Error:
                continue
            if reader.line_num > 1 and any('"' in cell for cell in cells):
                continue  # A title's lone quote has run into the header below it.
            names = set(map(folded, cells))
            score = len(names & wanted), sum(any(map(str.isalpha, name)) for name in names)
            if score > best:
                best, found = score, (above + reader.line_num, separator, cells)
        if best[0] == len(wanted) > 1:
            break
    if found is None:
        raise TableError(f"{path}: the file has no header; a site without rows still needs one")
    line, separator, header = found
    if not best[0]:
        raise TableError(f"{path}: no line names the column {next(iter(expected))!r}", header)
    while not header[-1]:
        header.pop()
    return line, separator, header


def _rows(
    path: Path, file: TextIO, header_line: int, separator: str, width: int, lines: "array[int]"
) -> Iterator[list[str]]:
    """The rows below the header that are not blank or ruled. `lines` gets each one's line."""
    file.seek(0)
    below = itertools.islice(file, header_line, None)
    reader = csv.reader(below, delimiter=separator, skipinitialspace=True, strict=True)
    line, padded_width = header_line + 1, 0
    try:
        for row in reader:
            if "".join(row).replace("-", "").strip():
                if len(row) != width:
                    # Empty cells at the end are harmless if every such row has as many.
                    padded_width = padded_width or len(row)
                    if not width < len(row) == padded_width or "".join(row[width:]).strip():
                        raise TableError(
                            f"{path}, line {line}: {len(row)} cells under a header of {width}; "
                            f"look for a lost cell, or a {separator!r} outside quotes",
                            row,
                        )
                    del row[width:]
                lines.append(line)
                yield row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"{path}, line {line}: {error}; look for a stray quote") from None


def _flat_blocks(rows: Iterator[list[str]], width: int) -> Iterator[pl.Series]:
    count = max(1, _CELLS_AT_ONCE // width)
    while block := list(itertools.chain.from_iterable(itertools.islice(rows, count))):
        yield pl.Series(block, dtype=pl.String)


def _check_last_row(table: Table) -> None:
    """Refuse a spreadsheet's row of totals, which would pass for one very large example."""
    for name, cell in zip(table.header, table.cells[-1:].ravel().tolist(), strict=False):
        text = table.texts[cell]
        if _TOTAL.fullmatch(text):
            same = (table.texts == text).to_numpy()[table.column(name)]
            if same.sum() == 1:
                table.refuse(name, same, "this is a row of totals, not an example; delete it")


def _packed(file: Path) -> bool:
    return file.suffix.lower() in _ARCHIVES and Path(file.stem).suffix.lower() in _TABLES


def _read_parquet(path: Path) -> Table:
    try:
        scan = pl.scan_parquet(path, glob=False)
        schema = scan.collect_schema()
        header = [n for n, kind in schema.items() if not kind.is_nested() and kind != pl.Binary]
        if not header:
            raise TableError(f"{path}: no column holds plain numbers or text")
        _check_size(path, scan.select(pl.len()).collect().item(), len(header))
        frame = scan.select(pl.nth([schema.names().index(name) for name in header])).collect()
        blocks = (
            block.select(pl.concat_arr(pl.all().cast(pl.String).fill_null(""))).to_series()
            for block in frame.iter_slices(max(1, _CELLS_AT_ONCE // len(header)))
        )
        cells, texts = _coded((block.arr.explode() for block in blocks), len(header))
    except pl.exceptions.PolarsError as error:
        raise TableError(f"{path}: not a Parquet file that can be read", str(error)) from None
    numerals = read_numerals(texts, point_is_usual=True)
    return Table(path, tuple(header), cells, texts, numerals, np.arange(1, len(cells) + 1), "row")


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise TableError(
            f"{path}: past the limit of {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells for a table"
        )


def _coded(blocks: Iterable[pl.Series], width: int) -> tuple[NDArray[np.uint32], pl.Series]:
    """Blocks of cells, row after row, as `Table.cells` and `Table.texts`."""
    cells, texts, known = [np.empty((0, width), np.uint32)], [pl.Series(dtype=pl.String)], 0
    for block in blocks:
        distinct = block.unique(maintain_order=True)
        indices = pl.int_range(known, known + len(distinct), dtype=pl.UInt32, eager=True)
        cells.append(block.replace_strict(distinct, indices).to_numpy().reshape(-1, width))
        texts.append(distinct.str.strip_chars())
        known += len(distinct)
    by_column = np.empty((sum(map(len, cells)), width), np.uint32, order="F")
    return np.concatenate(cells, out=by_column), pl.concat(texts).rechunk()
