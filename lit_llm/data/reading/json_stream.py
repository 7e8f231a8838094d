"""Decodes JSON one value at a time, so that a file of any size needs little memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.table import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, is_too_deep
from lit_llm.errors import UserError

NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte-order marks between rows.
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")
LONG_NUMBER = "a number has thousands of digits; put it in quotes"
LONGEST_TOKEN = len(r"\ud83d\ude00")


class Decoded(NamedTuple):
    value: Any
    end: int
    flaw: str | None  # Why a value that is valid JSON still cannot be a row.


class Decoder:
    """Python's decoder, which also finds what that lets through."""

    def __init__(self) -> None:
        self._repeated_key: str | None = None
        self._decode = json.JSONDecoder(
            strict=False,  # People type real tabs and line breaks into strings.
            object_pairs_hook=self._object,
            parse_constant=lambda word: None if word == "NaN" else float(word),  # NaN is pandas' null.
        ).raw_decode

    def decode(self, text: str, start: int = 0) -> Decoded:
        self._repeated_key = None
        value, end = self._decode(text, start)
        return Decoded(value, end, self._flaw(value, text[start:end]))

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            [(self._repeated_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        return fields

    def _flaw(self, value: Any, written: str) -> str | None:
        # Each walk over the value comes after a look at the text that clears nearly every row.
        if len(written) > MAX_ROW_CHARS:
            return TOO_LARGE
        if written.count("{") + written.count("[") > MAX_DEPTH and is_too_deep(value):
            return TOO_DEEP
        if self._repeated_key is not None:
            return f'the key "{self._repeated_key}" occurs twice in one object; keep one'
        if SURROGATE_ESCAPE.search(written) and (half := SURROGATE.search(json.dumps(value, ensure_ascii=False))):
            return f"\\u{ord(half[0]):04x} is half of a character, probably of an emoji that was cut; remove it"
        return None


def syntax_cause(error: json.JSONDecodeError) -> str:
    expected = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    where = f"at `{found}`" if found else "at the end"
    return f"not valid JSON: {expected[0].lower()}{expected[1:]} {where}"


class JsonStream:
    """A cursor in a JSON text, which knows its line."""

    def __init__(self, file: File, text: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = text
        self._decoder = Decoder()
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """Moves to the next character that is not a space, and gives it. At the end, gives ""."""
        while not (found := NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def accept(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def expect(self, character: str) -> None:
        if not self.accept(character):
            raise self._unexpected(f"`{character}`")

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of a list or object, for the caller to read it. Allows a last comma."""
        self.expect(opening)
        while not self.accept(closing):
            yield
            if not self.accept(",") and self.peek() != closing:
                raise self._unexpected(f"`,` or `{closing}`")

    def object_keys(self) -> Iterator[str]:
        """Gives each key of an object and stops before its value, for the caller to read it."""
        for _ in self.members("{", "}"):
            if self.peek() != '"':
                raise self._unexpected("a key in double quotes")
            key = self.value().value
            self.expect(":")
            yield key

    def value(self) -> Decoded:
        if not self.peek():
            raise self._unexpected("a value")
        while True:
            try:
                decoded = self._decoder.decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if self._may_go_on(error.pos, error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._file.fault(syntax_cause(error), self.line) from None
            except (RecursionError, ValueError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else LONG_NUMBER
                raise self._file.fault(cause, self.line) from None
            # A number that the buffer cuts short is still a number.
            if not (self._may_go_on(decoded.end) and self._read_more()):
                self._advance(decoded.end)
                return decoded

    def _may_go_on(self, position: int, in_string: bool = False) -> bool:
        return in_string or position + LONGEST_TOKEN >= len(self._buffer)

    def _read_more(self) -> bool:
        unread = len(self._buffer) - self._at
        if unread > MAX_ROW_CHARS + LONGEST_TOKEN:
            raise self._file.fault(TOO_LARGE, self.line)
        # Doubling keeps the time linear for a value that takes many reads.
        more = self._text.read(max(CHUNK, unread))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _unexpected(self, expected: str) -> UserError:
        found = f"found `{self.peek()}`" if self.peek() else "the file ends; it may have been cut short"
        return self._file.fault(f"not valid JSON: expecting {expected}, but {found}", self.line)
