import gzip
import random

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
        ("cp1252", []),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_text(read, encoding, notes, line_end):
    reading = read("a.csv", TABLE.replace("\n", line_end).encode(encoding))
    assert (reading.fields, reading.notes) == (ROWS, notes)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_long_file_in_a_wide_encoding_is_read(read, encoding):
    assert read("a.csv", ("text\r\n" + "Café\r\n" * 500).encode(encoding)).fields == [{"text": "Café"}] * 500


@pytest.mark.parametrize("rows_before", [0, 500])
def test_a_stray_zero_byte_does_not_make_utf8_another_encoding(read, rows_before):
    content = "text\n" + "Café\n" * rows_before + "a\0b\n" + "Café\n" * 5
    assert read("a.csv", content).fields[-6:-4] == [{"text": "a\0b"}, {"text": "Café"}]


def test_an_accent_far_into_the_file_decides_the_encoding(read):
    assert read("a.txt", b"plain\n" * 300_000 + b"caf\xe9").fields[0]["text"].endswith("plain\ncafé")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода и мы пойдём гулять в парк после обеда.", "cp1251"),
        ("今日は天気がいいので、午後は公園へ散歩に行きましょう。", "cp932"),
        ("今天天氣很好～我們下午去公園散步吧。", "cp950"),
        ("Dziękuję za pomoc. Czy mogę zwrócić książkę?", "cp1250"),
        ("Děkuji mnohokrát. Objednávka byla odeslána včera.", "cp1250"),
        ("Teşekkür ederim. Siparişiniz yarın gönderilecek.", "cp1254"),
    ],
)
def test_a_code_page_is_guessed_with_a_warning_that_names_the_setting(read, text, encoding):
    reading = read("a.csv", f"text\n{text}\n".encode(encoding))
    assert reading.fields == [{"text": text}]
    [warning] = reading.warnings
    assert warning.startswith(f"a.csv: read as {encoding}, which is a guess") and "set `encoding`" in warning


WESTERN = [
    *("It’s 3 €", "Café au lait?", "£5", "Wait… what?", "“Yes”", "naïve", "20 °C", "2019–2020", "Acme™", "© 2024"),
    *("Müller in Zürich", "Señor García", "crème brûlée", "São Paulo", "Où est la gare ?", "Die Straße ist groß"),
    *("¿Dónde está?", "Perché è così?", "La città è bella", "déjà vu", "På øen", "Hyvää päivää", "l’œuvre", "½ cup"),
    *("10 µm", "«Bonjour»", "lunedì", "é", "Paris", "Thank you", "How much is it?", "42"),
]


def test_short_western_files_from_excel_are_read_as_windows_1252(read):
    draw = random.Random(0)
    for _ in range(200):
        rows = [draw.choices(WESTERN, k=2) for _ in range(draw.randint(1, 4))]
        content = "".join(";".join(row) + "\r\n" for row in [["prompt", "completion"], *rows])
        assert [list(row.values()) for row in read("a.csv", content.encode("cp1252")).fields] == rows


def test_a_bad_byte_in_utf8_is_an_error_with_its_line(read):
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: the byte 0xFF is not valid UTF-8"):
        read("a.jsonl", '{"text": "é"}\n{"text": "b"}\n'.encode() + b'{"text": "\xff"}\n')


def test_a_given_encoding_is_used_without_a_note(read):
    reading = read("a.csv", "text\nŁódź\n".encode("cp1250"), encoding="cp1250")
    assert (reading.fields, reading.notes, reading.warnings) == ([{"text": "Łódź"}], [], [])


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
