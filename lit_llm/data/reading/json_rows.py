"""Rows from JSON: one a line, in a list, in a wrapped list, in parallel lists, or one after another."""

import json
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TextIO

from lit_llm.data.reading.decoding import bounded_lines, open_text
from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.table import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Row, is_too_deep, named_row
from lit_llm.errors import UserError
from lit_llm.terminal import listing

LINES_SUFFIXES = {".jsonl", ".ndjson"}
JSON_TYPES = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}
MESSAGE_COLUMNS = {"messages", "conversation", "conversations", "prompt", "completion", "chosen", "rejected"}
# In a single row, these columns never hold a list of texts or of chats.
PARALLEL_COLUMNS = MESSAGE_COLUMNS | {"instruction", "question", "text"}
MESSAGE_KEYS = ({"role", "content"}, {"role", "parts"}, {"from", "value"})
PADDING = " \t\n\ufeff\xa0\x1a"  # Joining files leaves byte-order marks, and old Windows programs end with Ctrl-Z.
SEPARATOR = re.compile(f"[{PADDING}]*[,:]?[{PADDING}]*")
OPENS_LONGER_VALUE = re.compile(r"\[.*|.*(,|:\s*[\[{])")
LOOKAHEAD = 32  # longer than any word or escape of JSON, and than the text that an error quotes
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class JsonValue(NamedTuple):
    """The value at `text[start:end]`. `error` says why it cannot be a row, though it is valid JSON."""

    value: Any
    start: int
    end: int
    error: str | None


class Decoder(json.JSONDecoder):
    """Python's decoder, which also finds the repeated keys and half characters that it would let through."""

    def __init__(self) -> None:
        super().__init__(
            strict=False,  # People type real tabs and line breaks into strings.
            object_pairs_hook=self._object,
            parse_constant=lambda word: None if word == "NaN" else float(word),  # NaN is pandas' null.
        )
        self._repeated_key: str | None = None

    def value_at(self, text: str, start: int) -> JsonValue:
        self._repeated_key = None
        value, end = self.raw_decode(text, start)
        return JsonValue(value, start, end, self._error(value, text[start:end]))

    def members(self, text: str, start: int) -> Iterator[JsonValue]:
        """The items of the valid list that opens at `start`, or such an object's keys and values in turn."""
        closing = "]" if text[start] == "[" else "}"
        position = _skip(text, start + 1)
        while not text.startswith(closing, position):
            member = self.value_at(text, position)
            yield member
            position = _skip(text, member.end)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            [(self._repeated_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        return fields

    def _error(self, value: Any, written: str) -> str | None:
        # Each walk over the value comes after a cheap test of the text, which nearly every row passes.
        if len(written) > MAX_ROW_CHARS:
            return TOO_LARGE
        if is_too_deep(value, written):
            return TOO_DEEP
        if self._repeated_key is not None:
            return f'the key "{self._repeated_key}" occurs twice in one object; keep one'
        half = SURROGATE_ESCAPE.search(written) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))
        if half:
            return f"\\u{ord(half[0]):04x} is half of a character, probably of an emoji that was cut; remove it"
        return None


def read_json(file: File) -> Iterator[Row]:
    if not _is_json_lines(file):
        return _document_rows(file)
    if file.suffix not in LINES_SUFFIXES:
        file.note("read as JSON Lines")
    return _line_rows(file)


def _is_json_lines(file: File) -> bool:
    """Whether more follows a first line that is a whole value. If that line is broken, the suffix decides."""
    head = _first_lines(file)
    if not head or "{" in head:  # Only pretty-printing leaves a brace alone on a line.
        return False
    if len(head[0]) > MAX_ROW_CHARS:
        return file.suffix in LINES_SUFFIXES and not head[0].lstrip(PADDING).startswith("[")
    try:
        json.loads(head[0].removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return file.suffix in LINES_SUFFIXES and not OPENS_LONGER_VALUE.fullmatch(head[0])
    return len(head) > 1


def _first_lines(file: File) -> list[str]:
    """Those that are not blank: twenty, or fewer if they are long. One over the limit is cut."""
    lines: list[str] = []
    with open_text(file) as text:
        while len(lines) < 20 and (line := text.readline(MAX_ROW_CHARS + 2)):
            if len(line) > MAX_ROW_CHARS + 1:
                return [*lines, line]
            if line.strip(PADDING):
                lines.append(line.strip(PADDING))
            if len(lines) > 1 and sum(map(len, lines)) > CHUNK:
                break
    return lines


def _line_rows(file: File) -> Iterator[Row]:
    decoder = Decoder()
    with open_text(file) as text:
        for number, line in enumerate(bounded_lines(text), 1):
            if line is None:
                yield Row(file.name, number, "line", {}, TOO_LARGE)
                continue
            try:
                # Nearly always one value. Joining files that lack a last line end puts two on a line.
                yield from [_as_row(file, number, value) for value in _values(decoder, line.strip(PADDING))]
            except (ValueError, RecursionError) as error:
                yield Row(file.name, number, "line", {}, _cause(error))


def _values(decoder: Decoder, line: str) -> Iterator[JsonValue]:
    position = 0
    while position < len(line):
        if position and line[position] != "{":
            raise json.JSONDecodeError("Extra text", line, position)
        value = decoder.value_at(line, position)
        yield value
        position = _skip(line, value.end)


def _document_rows(file: File) -> Iterator[Row]:
    with open_text(file) as stream:
        yield from JsonDocument(file, stream).rows()


class JsonDocument:
    """Any JSON other than JSON Lines. A list is read a few rows at a time, and an object around all rows whole."""

    def __init__(self, file: File, stream: TextIO) -> None:
        self._file = file
        self._stream = stream
        self._decoder = Decoder()
        self._text = ""  # from the latest row on, as far as it has been read
        self._dropped = 0  # the characters before that
        self._row_start = 0
        self._line = 1  # of the latest row
        self._position = 0  # of what comes next
        of_file = file.share_read
        file.share_read = lambda: of_file() * (self._dropped + self._row_start) / (self._dropped + len(self._text))

    def rows(self) -> Iterator[Row]:
        try:
            yield from self._top_level_rows()
        except (UserError, UnicodeError):
            raise
        except (ValueError, RecursionError) as error:
            raise self._error_at(getattr(error, "pos", self._position), _cause(error)) from None

    def _top_level_rows(self) -> Iterator[Row]:
        self._skip_separator()
        if self._next == "[" and self._file.suffix != ".json":
            self._file.note("read as one JSON list")
        if self._next == "{":
            value = self._value(may_hold_rows=True)
            self._skip_separator()
            yield from [self._row(value)] if self._next else self._object_rows(value)
        while self._next:
            yield from self._list_rows() if self._next == "[" else [self._row(self._value())]
            self._skip_separator()

    def _list_rows(self) -> Iterator[Row]:
        self._position += 1
        self._skip_separator()
        while self._next != "]":
            yield self._row(self._value())
            if not self._skip_separator() and self._next != "]":
                raise json.JSONDecodeError("Expecting `,` or `]`", self._text, self._position)
        self._position += 1

    @property
    def _next(self) -> str:
        return self._text[self._position : self._position + 1]

    def _skip_separator(self) -> bool:
        """Moves on to the next value or bracket. Returns whether more than white space lay before it."""
        while _skip(self._text, self._position) + LOOKAHEAD > len(self._text) and self._read_more(self._position):
            pass
        start = self._position
        self._position = _skip(self._text, start)
        return bool(self._text[start : self._position].strip(PADDING))

    def _value(self, may_hold_rows: bool = False) -> JsonValue:
        """The next value. If it may hold rows, the limit on a row applies only to each of its strings."""
        while True:
            try:
                value = self._decoder.value_at(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + LOOKAHEAD > len(self._text)
                if not (may_be_cut and self._read_more(error.pos if may_hold_rows else self._position)):
                    raise
                continue
            # A number that was cut is still a number.
            if value.end < len(self._text) or not self._read_more(value.end):
                self._position = value.end
                return value

    def _read_more(self, open_since: int) -> bool:
        """Whether there was more. What is being read began at `open_since`, and must keep to the limit."""
        if len(self._text) - open_since > MAX_ROW_CHARS + LOOKAHEAD:
            raise self._error_at(open_since, TOO_LARGE)
        # Doubling keeps the time linear for a value that takes many reads.
        more = self._stream.read(max(CHUNK, len(self._text) - self._position))
        if more:
            self._text = self._text[self._row_start :] + more
            self._dropped += self._row_start
            self._position -= self._row_start
            self._row_start = 0
        return bool(more)

    def _error_at(self, position: int, cause: str) -> UserError:
        return self._file.error(cause, self._line + self._text.count("\n", self._row_start, position))

    def _object_rows(self, whole: JsonValue) -> Iterator[Row]:
        """A file of one object holds parallel lists, a wrapped list such as `{"data": [...]}`, or a single row."""
        file = self._file
        lists = {key: items for key, items in whole.value.items() if isinstance(items, list) and items}
        of_objects = [key for key, items in lists.items() if isinstance(items[0], dict)]
        if PARALLEL_COLUMNS & (lists.keys() - of_objects):
            self._file.note(f"read parallel lists as rows{_not_using(whole.value, lists)}")
            if len(set(map(len, lists.values()))) > 1:
                raise file.error(f"its lists differ in length: {listing(f'{key} {len(lists[key])}' for key in lists)}")
            for number, values in enumerate(zip(*lists.values(), strict=True), start=1):
                yield named_row(file.name, number, "row", dict(zip(lists, values, strict=True)))
        elif (
            not of_objects or _is_asked_once(whole.value) or any(_is_message(key, lists[key][0]) for key in of_objects)
        ):
            yield self._row(whole)
        elif len(of_objects) > 1:
            raise file.error(f"holds several lists of rows ({listing(of_objects)}); save each as a file of its own")
        else:
            self._file.note(f'read the rows under "{of_objects[0]}"{_not_using(whole.value, of_objects)}')
            members = self._decoder.members(self._text, whole.start)
            starts = {key.value: value.start for key, value in zip(members, members, strict=True)}
            yield from map(self._row, self._decoder.members(self._text, starts[of_objects[0]]))

    def _row(self, value: JsonValue) -> Row:
        self._line += self._text.count("\n", self._row_start, value.start)
        self._row_start = value.start
        return _as_row(self._file, self._line, value)


def _not_using(fields: dict[str, Any], used: Container[str]) -> str:
    unused = [f'"{key}"' for key in fields if key not in used]
    return f"; not using {listing(unused, 50)}" if unused else ""


def _is_asked_once(fields: dict[str, Any]) -> bool:
    """One row may hold a question, and a list of its answers."""
    asks = any(isinstance(fields.get(key), str) for key in ("prompt", "instruction", "question", "query"))
    return asks and not fields.keys().isdisjoint(("instances", "answers", "completions", "responses", "tools"))


def _is_message(key: str, item: dict[str, Any]) -> bool:
    """A file of one conversation is also an object around a list of objects."""
    names = {name.strip().lower() for name in item}
    if key.strip().lower() not in MESSAGE_COLUMNS:
        is_segment = key == "segments" and names == {"label", "text"}
        return is_segment or key == "thread" or any(keys <= names for keys in MESSAGE_KEYS)
    return bool(names & {"role", "from"}) or not any(isinstance(value, list) for value in item.values())


def _skip(text: str, position: int) -> int:
    separator = SEPARATOR.match(text, position)
    return separator.end() if separator else position


def _as_row(file: File, line: int, decoded: JsonValue) -> Row:
    if decoded.error:
        return Row(file.name, line, "line", {}, decoded.error)
    if not isinstance(decoded.value, dict):
        found = JSON_TYPES.get(type(decoded.value), "a number")
        return Row(file.name, line, "line", {}, f"the row is {found}, but must be an object with named columns")
    return named_row(file.name, line, "line", decoded.value)


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits; put it in quotes"
    expected = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    where = f"at `{found}`" if found else "at the end; it may have been cut short"
    return f"not valid JSON: {expected[0].lower()}{expected[1:]} {where}"
