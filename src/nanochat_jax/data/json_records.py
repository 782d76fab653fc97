"""Reads the records of JSON Lines, or of a file that is one JSON value, as tools write those."""

import ast
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from nanochat_jax.data.listing import Note
from nanochat_jax.data.tables import Record
from nanochat_jax.errors import BadRecord, require
from nanochat_jax.files.containers import Member
from nanochat_jax.files.text import LONGEST_TEXT, decoded, lines_of, rest_of

WRAPPERS = {"data", "rows", "records", "items", "examples", "documents"}  # as in {"data": [...]}
ABOUT_THE_FILE = {"version", "schema"}  # beside a wrapper, these are not worth a note
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')  # of a record, or of a list of them
NOT_SPACE = re.compile(r"\S")
STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
DECODER = json.JSONDecoder()
WINDOW = 2**20  # characters of a list that are read at a time
EDGE = 16  # characters, which is more than an escape or a word such as -Infinity takes


def json_records(
    member: Member, fields: Sequence[str], may_be_one_line: bool, note: Note
) -> Iterator[Record]:
    """Yields each record. A line that isn't JSON gives a `BadRecord` in its place.

    An object with one of the `fields` is a record, and no wrapper around others. Unless the whole
    list `may_be_one_line`, an only line is one record.
    """
    name = member.name
    with decoded(member) as file:
        if re.match(r"\s*\[" if may_be_one_line else r"\s*\[[ \t]*[\r\n]", member.start_text):
            items = enumerate(_stream_list(_Window(file, name)), 1)
            yield from ((f"{name}, item {number}", item) for number, item in items)
            return
        lines = ((n, line) for n, line in enumerate(lines_of(file, name), 1) if line.strip())
        top = list(itertools.islice(lines, 1))
        if not top:
            return
        [(number, line)] = top
        if _goes_on(line):
            text = line + rest_of(file, name, LONGEST_TEXT, "Save it as JSON Lines.")
            yield from _items(_parse_all(text, name, number), name, number, fields, note)
            return
        top += itertools.islice(lines, 1)
        if len(top) == 1 and may_be_one_line:
            yield from _items(_parse_all(line, name, number), name, number, fields, note)
            return
        for number, line in itertools.chain(top, lines):
            try:
                record = json.loads(line.rstrip("\n"))
            except (ValueError, RecursionError) as error:
                record = _fault(error, name, number)
            yield f"{name}, line {number}", record


def decode_cell(value: Any) -> Any:
    """Returns what a text spells in JSON or as a Python literal, and anything else as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    # pandas writes a list to CSV as Python or NumPy prints it, and NumPy leaves out the commas.
    literal = STRING_OR_GAP.sub(lambda match: match[1] or ", ", value.strip())
    try:
        return ast.literal_eval(literal)  # it reads constants, and runs nothing
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


class _Window:
    """The part of a long JSON text that is being parsed, so that the rest needn't be in memory."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at = "", 0
        self._lines_before = self._columns_before = 0

    def take(self, mark: str) -> bool:
        """Passes over white space, and then over `mark` if that is next. "" stands for the end."""
        while (at := _after_space(self._text, self._at)) == len(self._text):
            self._at = at
            if not self._read_on():
                return mark == ""
        is_next = self._text[at] == mark
        self._at = at + 1 if is_next else at
        return is_next

    def value(self) -> Any:
        """Parses the next value. Near the window's edge, it may only seem to be faulty or whole."""
        self.take(" ")
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = "Unterminated" in error.msg or error.pos > len(self._text) - EDGE
                if not (is_cut and self._read_on()):
                    raise self.fault(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise _fault(error, self._name, self._lines_before + 1) from None
            else:
                if end <= len(self._text) - EDGE or not self._read_on():
                    self._at = end
                    return value

    def fault(self, what: str, at: int | None = None) -> BadRecord:
        error = json.JSONDecodeError(what, self._text, self._at if at is None else at)
        if error.lineno == 1:
            error.colno += self._columns_before
        return _fault(error, self._name, self._lines_before + 1)

    def _read_on(self) -> bool:
        """Reading as much again as is pending keeps one huge item linear in time."""
        pending = len(self._text) - self._at
        require(
            pending <= LONGEST_TEXT,
            f"{self._name} has an item of over {LONGEST_TEXT:,} characters. Split it.",
        )
        more = self._file.read(min(max(WINDOW, pending), LONGEST_TEXT + 1 - pending))
        if more:
            *lines, last = self._text[: self._at].split("\n")
            self._lines_before += len(lines)
            self._columns_before = len(last) if lines else self._columns_before + len(last)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _stream_list(window: _Window) -> Iterator[Any]:
    window.take("[")
    is_closed = window.take("]")
    while not is_closed:
        yield window.value()
        is_closed = window.take("]")
        if not (is_closed or window.take(",")):
            raise window.fault("Expecting ',' delimiter")
    if not window.take(""):
        raise window.fault("Extra data")


def _after_space(text: str, at: int) -> int:
    match = NOT_SPACE.search(text, at)
    return match.start() if match else len(text)


def _goes_on(line: str) -> bool:
    """Tells whether a line starts a JSON value that is faultless so far, and doesn't end there."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos == len(line)
    except (ValueError, RecursionError):
        pass
    return False


def _parse_all(text: str, name: str, first_line: int) -> list[Any]:
    """Returns the values that follow each other in a text: one, or several as jq prints them."""
    values, end = [], 0
    try:
        while (start := _after_space(text, end)) < len(text):
            value, end = DECODER.raw_decode(text, start)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise _fault(error, name, first_line) from None
    return values


def _items(
    values: list[Any], name: str, line: int, fields: Sequence[str], note: Note
) -> Iterator[Record]:
    if len(values) == 1:
        value = values[0]
        if isinstance(value, dict):
            rows = _from_pandas(value) or _from_columns(value, fields)
            value = rows or _unwrapped(value, name, fields, note)
        if not isinstance(value, list):
            return iter([(f"{name}, line {line}", value)])
        values = value
    return ((f"{name}, item {number}", item) for number, item in enumerate(values, 1))


def _unwrapped(value: dict[str, Any], name: str, fields: Sequence[str], note: Note) -> Any:
    """Returns what a wrapper such as {"version": 1, "data": [...]} holds, or else the object."""
    if len(value) == 1 and value.keys() <= WRAPPERS:
        [content] = value.values()
        return content if isinstance(content, list) or value.keys().isdisjoint(fields) else value
    lists = [
        key
        for key, content in value.items()
        if isinstance(content, list) and (key in WRAPPERS or dict in map(type, content))
    ]
    is_record = any(key.strip().lower() in fields for key in value)
    if is_record or len(lists) != 1 or lists[0] not in WRAPPERS:
        return value
    if others := sorted(value.keys() - {lists[0]} - ABOUT_THE_FILE):
        note(f'Read the list "{lists[0]}" of {name}, and left out {str(others)[:200]} beside it.')
    return value[lists[0]]


def _from_pandas(value: dict[str, Any]) -> list[Any] | None:
    """Returns the rows of a DataFrame that `to_json` wrote by columns, by index or split."""
    if value.keys() - {"index"} == {"columns", "data"}:
        columns, rows = value["columns"], value["data"]
        is_table = type(columns) is type(rows) is list
        if is_table and all(type(row) is list and len(row) == len(columns) for row in rows):
            return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
    if not value or not all(isinstance(content, dict) for content in value.values()):
        return None
    if all(map(str.isdecimal, value)):
        return list(value.values())
    index = next(iter(value.values())).keys()
    if all(map(str.isdecimal, index)) and all(cells.keys() == index for cells in value.values()):
        return [{column: cells[row] for column, cells in value.items()} for row in index]
    return None


def _from_columns(value: dict[str, Any], fields: Sequence[str]) -> list[Any] | None:
    """Returns the rows of an object that has a list for each column, as in {"text": [...]}."""
    columns = value.values()
    if not all(isinstance(cells, list) for cells in columns) or len(set(map(len, columns))) != 1:
        return None
    # A list of objects is rather the messages of one record.
    if not any(key.lower() in fields and dict not in map(type, value[key]) for key in value):
        return None
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _fault(error: Exception, name: str, first_line: int) -> BadRecord:
    if not isinstance(error, json.JSONDecodeError):
        return BadRecord(
            f"{name}, line {first_line}: a value is nested too deeply or too large. Remove it."
        )
    return BadRecord(
        f"{name}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON "
        f"({error.msg}). A .jsonl file holds one record a line, and a .json file one list."
    )
