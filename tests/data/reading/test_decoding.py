import gzip

import pytest

from lit_llm.errors import UserError

TABLE = 'prompt,completion\n"Café\nau lait?",It’s 3 €\n'
ROWS = [{"prompt": "Café\nau lait?", "completion": "It’s 3 €"}]


@pytest.mark.parametrize(
    ("encoding", "notes"),
    [
        ("utf-8", []),
        ("utf-8-sig", []),
        ("utf-16", ["a.csv: read as UTF-16"]),
        ("utf-16-le", ["a.csv: read as UTF-16-LE"]),
        ("utf-16-be", ["a.csv: read as UTF-16-BE"]),
        ("utf-32", ["a.csv: read as UTF-32"]),
        ("cp1252", ["a.csv: read as Windows-1252"]),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_text(read, encoding, notes, line_end):
    reading = read("a.csv", TABLE.replace("\n", line_end).encode(encoding))
    assert (reading.fields, reading.notes) == (ROWS, notes)


def test_an_accent_far_into_the_file_decides_the_encoding(read):
    assert read("a.txt", b"plain\n" * 300_000 + b"caf\xe9").fields[0]["text"].endswith("plain\ncafé")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода, и мы пойдём гулять в парк после обеда.", "cp1251"),
        ("今日は天気がいいので、午後は公園へ散歩に行きましょう。", "cp932"),
    ],
)
def test_other_scripts_are_not_taken_for_western_text(read, text, encoding):
    reading = read("a.csv", f"text\n{text}\n".replace(",", "").encode(encoding))
    assert reading.fields == [{"text": text.replace(",", "")}]
    assert reading.notes == [f"a.csv: read as {encoding}"]


def test_a_bad_byte_in_utf8_is_an_error_with_its_line(read):
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: the byte 0xFF is not valid UTF-8"):
        read("a.jsonl", '{"text": "é"}\n{"text": "b"}\n'.encode() + b'{"text": "\xff"}\n')


def test_a_given_encoding_is_used_without_a_note(read):
    reading = read("a.csv", "text\nŁódź\n".encode("cp1250"), encoding="cp1250")
    assert (reading.fields, reading.notes) == ([{"text": "Łódź"}], [])


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"text\ncaf\xe9\n", "utf-8", "a.csv, line 2: the byte 0xE9 is not valid utf-8"),
        (b"\xef\xbb\xbftext\n", "cp1252", "byte-order mark says UTF-8, but `encoding` is cp1252"),
        (b"text\n", "klingon", '"klingon" is not an encoding'),
        (bytes(range(256)) * 4, None, "this is not a text file"),
        (gzip.compress(TABLE.encode())[:-9], None, "the gzip file is damaged or cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", None, "run `git lfs pull`"),
    ],
    ids=["wrong", "contradicted", "unknown", "binary", "cut gzip", "lfs"],
)
def test_what_cannot_be_decoded_is_refused_with_the_cause(read, content, encoding, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", content, encoding=encoding)


@pytest.mark.parametrize("name", ["a.csv.gz", "A.CSV.GZ", "a.csv"])
@pytest.mark.parametrize("pack", [gzip.compress, bytes])
def test_gzip_is_told_by_content(read, name, pack):
    assert read(name, pack(TABLE.encode("utf-16"))).fields == ROWS
