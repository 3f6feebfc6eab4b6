"""Reads CSV and .xlsx files, and writes CSV files, as spreadsheet programs save and open them."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

type RequiredColumns = Sequence[str | tuple[str, ...]]  # a tuple lists alternatives

DELIMITERS = ",;\t"
MAX_LINES_ABOVE_HEADER = 20
MAX_EXACT_SPREADSHEET_INTEGER = 10**15 - 1  # spreadsheets keep 15 significant digits
BOOLEAN_VALUES = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}
# A spreadsheet that uses semicolons or tabs as its delimiter splits cells at them, and each part could be a formula.
FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])""")

csv.field_size_limit(2**24)  # a breast's outline is one cell


class CsvError(ValueError):
    """The message names the file, the line and the cause."""


class MissingHeaderError(CsvError):
    """No line resembles the header, unlike a header with one misspelt column."""


@dataclass(frozen=True)
class CsvRow:
    source: str
    line_number: int
    cells: Mapping[str, str]
    delimiter: str = ","

    def __getitem__(self, column: str) -> str:
        """Return the stripped cell, or "" if the file has no such column."""
        return self.cells.get(column, "")

    def create_error(self, message: str) -> CsvError:
        return CsvError(f"{self.source}, line {self.line_number}: {message}")

    def get_required(self, column: str) -> str:
        if not self[column]:
            raise self.create_error(f"{column} is empty")
        return self[column]

    def parse_path(self, column: str) -> str:
        """Return the cell with backslashes replaced by forward slashes."""
        return self.get_required(column).replace("\\", "/")

    def parse_number(self, column: str) -> float:
        cell = self[column]
        thousands_separators = ",." if self.delimiter == ";" else ","  # such locales write 1.234,5
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{thousands_separators}]\d{{3}}", cell):
            digits = re.sub(r"[.,]", "", cell)
            raise self.create_error(f"{column} {cell!r} is ambiguous: write {digits}, or {cell}0 if those are decimals")
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.create_error(f"{column} must be a number, not {cell!r}")
        return value

    def parse_boolean(self, column: str) -> bool:
        flag = BOOLEAN_VALUES.get(re.sub(r"[.,]0+$", "", self[column].lower()))
        if flag is None:
            raise self.create_error(f"{column} must be 0 or 1, not {self[column]!r}")
        return flag

    def parse_choice[Choice: str](self, column: str, allowed: Collection[Choice]) -> Choice:
        """Return the member of `allowed` that the cell names, ignoring case, spaces and hyphens."""
        label = _normalise_label(self[column])
        for choice in allowed:
            if _normalise_label(choice) == label:
                return choice
        raise self.create_error(f"{column} must be one of {', '.join(allowed)}, not {self[column]!r}")


def read_rows(source: Path | bytes, required: RequiredColumns, name: str = "the table") -> Iterator[CsvRow]:
    """Yield the rows below the first line that has the `required` columns. Errors call a bytes `source` `name`."""
    name = str(source) if isinstance(source, Path) else name
    try:
        if isinstance(source, Path) and source.suffix.lower() == ".xlsx":
            yield from _read_workbook_rows(source, required)
            return
        binary = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        with io.TextIOWrapper(binary, encoding="utf-8-sig", newline="") as lines:
            yield from _parse_rows(lines, required, name)
    except OSError as error:
        raise CsvError(f"{name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CsvError(f'{name} is not UTF-8 text: save it as "CSV UTF-8"') from error


def write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Stream `rows` to `file`, which must be open with `newline=""`. None becomes an empty cell."""
    writer = csv.writer(file)
    writer.writerow(columns)
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)


def _read_workbook_rows(path: Path, required: RequiredColumns) -> Iterator[CsvRow]:
    """Yield the rows of every visible sheet that has the `required` columns."""
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    try:
        with path.open("rb") as file, load_workbook(file) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        raise CsvError(f"{path} is not a readable .xlsx workbook: {error}") from error
    errors = []
    for name, sheet in sheets.items():
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        lines = ("\t".join(map(_quote_workbook_cell, row)) for row in rows)
        try:
            yield from _parse_rows(lines, required, f"{path}, sheet {name}")
        except MissingHeaderError as error:
            errors.append(error)
    if len(errors) == len(sheets):
        raise errors[0] if errors else CsvError(f"{path} has no visible sheet")


def _quote_workbook_cell(cell: object) -> str:
    """Return `cell` as a quoted CSV field on one line. A workbook stores every number as a float."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell) if abs(cell) <= MAX_EXACT_SPREADSHEET_INTEGER else f"{cell:.14E}"
    text = str(getattr(cell, "value", cell))  # a CellError's value is its text, such as #N/A
    return '"{}"'.format(" ".join(text.splitlines()).replace('"', '""'))


def _parse_rows(lines: Iterator[str], required: RequiredColumns, source: str) -> Iterator[CsvRow]:
    first_lines = list(islice(lines, MAX_LINES_ABOVE_HEADER))
    header_line, delimiter, columns = _find_header(first_lines, required, source)
    reader = csv.reader(
        chain(first_lines[header_line:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line_number = header_line + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            row = CsvRow(source, line_number, dict(zip(columns, cells, strict=False)), delimiter)
            line_number = header_line + reader.line_num + 1
            if any(cells[len(columns) :]):
                raise row.create_error(
                    f"there are more cells than columns: quote each cell that contains {delimiter!r}"
                )
            is_repeated_header = (
                _normalise_label(cells[0] if cells else "") == columns[0] and _normalise_header(cells) == columns
            )
            if any(cells) and not is_repeated_header:
                yield row
    except csv.Error as error:
        raise CsvError(f"{source}, line {line_number}: check the quotes ({error})") from error


def _find_header(first_lines: Sequence[str], required: RequiredColumns, source: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and column names."""
    requirements = [(alternatives,) if isinstance(alternatives, str) else alternatives for alternatives in required]
    fewest_missing = requirements
    for line_number, line in enumerate(first_lines, start=1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            columns = _normalise_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            missing = [alternatives for alternatives in requirements if not set(alternatives) & set(columns)]
            if columns and not missing:
                if duplicate := next((column for column in columns if column and columns.count(column) > 1), None):
                    raise CsvError(f"{source}, line {line_number}: there are two columns named {duplicate}")
                return line_number, delimiter, columns
            fewest_missing = min(fewest_missing, missing, key=len)
    missing_names = ", ".join(" or ".join(alternatives) for alternatives in fewest_missing)
    error_type = CsvError if len(fewest_missing) == 1 < len(requirements) else MissingHeaderError
    raise error_type(f"{source}: the header line must name these columns too: {missing_names}")


def _normalise_header(cells: Iterable[str]) -> list[str]:
    names = [_normalise_label(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _normalise_label(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lstrip("\ufeff").lower())


def _escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell
