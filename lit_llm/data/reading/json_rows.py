"""Rows from JSON in any layout: one a line, in a list, in a wrapped list, or one after another."""

import json
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from lit_llm.data.reading.decoding import bounded_lines, open_text
from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.json_stream import LONG_NUMBER, Decoded, Decoder, JsonStream, syntax_cause
from lit_llm.data.reading.table import TOO_DEEP, TOO_LARGE, Note, Row, listing, named_row

LINES_SUFFIXES = {".jsonl", ".ndjson"}
PADDING = " \t\n\ufeff\xa0\x1a"  # Old Windows programs end a file with Ctrl-Z.
JSON_TYPES = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}
TURN_LISTS = {"messages", "conversation", "conversations", "prompt", "completion", "chosen", "rejected"}


def read_json(file: File, note: Note) -> Iterator[Row]:
    if has_a_row_a_line(file):
        if file.suffix not in LINES_SUFFIXES:
            note("read as JSON Lines")
        yield from line_rows(file)
        return
    first_items = first_items_of(file)
    if "vid" in first_items:
        note("read parallel lists as rows")
        yield from parallel_rows(file)
        return
    wrapper = wrapping_key(file, first_items)
    with open_text(file) as text:
        stream = JsonStream(file, text)
        if wrapper is not None:
            note(f'read the rows under "{wrapper}"')
            yield from wrapped_rows(file, stream, wrapper)
            return
        if stream.peek() == "[" and file.suffix != ".json":
            note("read as one JSON list")
        while opening := stream.peek():
            yield from listed_rows(file, stream) if opening == "[" else [next_row(file, stream)]
            stream.accept(",")


def has_a_row_a_line(file: File) -> bool:
    """Tells JSON Lines by its first lines, even if some of them are broken."""
    with open_text(file) as text:
        head = text.read(CHUNK)
    lines = list(islice(filter(None, (line.strip(PADDING) for line in head.split("\n"))), 20))
    if len(lines) < 2:
        is_cut = len(head) == CHUNK
        return file.suffix in LINES_SUFFIXES and head.lstrip().startswith("{") and (is_cut or not is_whole(head))
    if "{" in lines:  # Only pretty-printing leaves a brace alone on a line.
        return False
    if is_whole(lines[0].removesuffix(",")):
        return True
    # Inside one JSON value, neither another object nor the end can follow an object without a comma.
    return not lines[0].startswith("[") and any(
        line.startswith("{") and following.startswith("{") and is_whole(line)
        for line, following in pairwise([*lines, "{" if len(lines) < 20 else ""])
    )


def is_whole(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def line_rows(file: File) -> Iterator[Row]:
    decoder = Decoder()
    with open_text(file) as text:
        for number, line in enumerate(bounded_lines(text), 1):
            if line is None:
                yield Row(file.name, number, "line", {}, TOO_LARGE)
            elif line := line.strip(PADDING):
                for decoded in values_in(line, decoder):
                    yield as_row(file, number, decoded)


def values_in(line: str, decoder: Decoder) -> list[Decoded]:
    """Nearly always one. Joining files that lack a last line end puts two on a line."""
    values: list[Decoded] = []
    start = 0
    try:
        while start < len(line):
            if values and line[start] != "{":
                raise json.JSONDecodeError("Extra text", line, start)
            values.append(decoder.decode(line, start))
            start = values[-1].end
            while start < len(line) and line[start] in PADDING + ",":
                start += 1
    except json.JSONDecodeError as error:
        return [Decoded(None, 0, syntax_cause(error))]
    except (RecursionError, ValueError) as error:
        return [Decoded(None, 0, TOO_DEEP if isinstance(error, RecursionError) else LONG_NUMBER)]
    return values


def parallel_rows(file: File) -> Iterator[Row]:
    """VidChain's preference file: one object with a list for each column."""
    with open_text(file) as text:
        columns = {key: values for key, values in json.load(text, strict=False).items() if isinstance(values, list)}
    if len(set(map(len, columns.values()))) > 1:
        raise file.fault(f"its lists differ in length: {listing(f'{key} {len(one)}' for key, one in columns.items())}")
    for number, values in enumerate(zip(*columns.values(), strict=True), start=1):
        yield named_row(file.name, number, "row", dict(zip(columns, values, strict=True)))


def first_items_of(file: File) -> dict[str, Any]:
    """If the file is one object, the first item of each list in it."""
    first_items: dict[str, Any] = {}
    with open_text(file) as text:
        stream = JsonStream(file, text)
        if stream.peek() != "{":
            return {}
        for key in stream.object_keys():
            if stream.peek() != "[":
                stream.value()
                continue
            for _ in stream.members("[", "]"):
                first_items.setdefault(key, stream.value().value)
        return {} if stream.peek() else first_items


def wrapping_key(file: File, first_items: dict[str, Any]) -> str | None:
    """The key that holds the rows, if the file is one object such as `{"version": 2, "data": [...]}`."""
    lists = {key: item for key, item in first_items.items() if isinstance(item, dict)}
    if any(is_turn(key, item) for key, item in lists.items()):
        return None
    if len(lists) > 1:
        raise file.fault(f"holds several lists of rows ({listing(lists)}); save each as a file of its own")
    return next(iter(lists), None)


def is_turn(key: str, item: dict[str, Any]) -> bool:
    """A file of one conversation is also an object around a list of objects."""
    names = {name.strip().lower() for name in item}
    if key.strip().lower() not in TURN_LISTS:
        return {"role", "content"} <= names or {"from", "value"} <= names
    return bool(names & {"role", "from"}) or not any(isinstance(value, list) for value in item.values())


def wrapped_rows(file: File, stream: JsonStream, wrapper: str) -> Iterator[Row]:
    for key in stream.object_keys():
        if key == wrapper:
            yield from listed_rows(file, stream)
        else:
            stream.value()


def listed_rows(file: File, stream: JsonStream) -> Iterator[Row]:
    for _ in stream.members("[", "]"):
        yield next_row(file, stream)


def next_row(file: File, stream: JsonStream) -> Row:
    stream.peek()
    line = stream.line
    return as_row(file, line, stream.value())


def as_row(file: File, line: int, decoded: Decoded) -> Row:
    if decoded.flaw:
        return Row(file.name, line, "line", {}, decoded.flaw)
    if not isinstance(decoded.value, dict):
        found = JSON_TYPES.get(type(decoded.value), "a number")
        return Row(file.name, line, "line", {}, f"the row is {found}, but must be an object with named columns")
    return named_row(file.name, line, "line", decoded.value)
