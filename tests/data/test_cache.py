"""Finding an entry without reading the rows, and what becomes of a cache or a file that cannot be trusted."""

import errno
import io
import os
import resource
import shutil
import time
from collections import Counter
from pathlib import Path

import datasets
import pytest

from lit_llm import SFTData, UserError
from lit_llm.data import checksums
from lit_llm.data.reading.arrow import DatasetTable
from lit_llm.data.reading.file_table import FileTable
from tests.data.preparing import numbered, numbers, prepare, written
from tests.plain import TOKENIZER


@pytest.fixture
def calls(monkeypatch):
    """Counts how often a table is hashed (`fingerprint`) and parsed (`rows`)."""
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (counts.update([name]), method(*arguments))[1])

    for owner in (FileTable, DatasetTable):
        count(owner, "fingerprint")
        count(owner, "rows")
    return counts


@pytest.fixture
def large_files(monkeypatch):
    """Every file of an entry counts as too large to be hashed at each start."""
    monkeypatch.setattr(checksums, "_ALWAYS_HASHED_BYTES", -1)


@pytest.fixture
def make_read_only(monkeypatch):
    """Refuses each write under the cache as a read-only mount does. Permissions would not bind root."""
    cache = str(Path("cache").absolute())

    def refuse(owner, name, writes):
        original = getattr(owner, name)

        def guarded(path, *arguments, **options):
            if str(path).startswith(cache) and writes(path, *arguments, **options):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return original(path, *arguments, **options)

        monkeypatch.setattr(owner, name, guarded)

    def make():
        refuse(os, "open", lambda path, flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR))
        refuse(io, "open", lambda path, mode="r", *_, **__: "r" not in mode)
        refuse(os, "mkdir", lambda path, *_, **__: not Path(path).exists())
        for name in ("utime", "unlink", "replace"):
            refuse(os, name, lambda *_, **__: True)

    return make


def settled(source):
    """Waits until a write would give the source's files another time than they have."""
    time.sleep(0.06)
    return source


def entry_files():
    return sorted(Path("cache/tokens").glob("*/*/*"))


def overwrite_middle(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(b"\xfe\xfe")


@pytest.mark.parametrize("kind", ["file", "saved", "mapped"])
def test_a_start_from_the_cache_hashes_nothing_and_reads_no_row(kind, calls, large_files, monkeypatch):
    datasets.Dataset.from_list(numbered(range(20))).save_to_disk("saved")
    sources = {"file": written("rows.jsonl", range(20)), "saved": "saved", "mapped": datasets.load_from_disk("saved")}
    first = prepare(settled(sources[kind]), holdout=4)
    calls.clear()
    monkeypatch.setattr(checksums, "_checksum", None)
    monkeypatch.setattr("lit_llm.data.store.Corpus.records", None)
    monkeypatch.setattr("lit_llm.data.store.Corpus._statuses", None)

    data = SFTData(sources[kind], holdout=4)
    again = data.prepare(TOKENIZER)
    again.require_rows()
    again.write_dropped_rows(Path("dropped.jsonl"))

    assert not calls
    assert len(data.make_plan().step(0)) == 16
    assert again.splits["train"].fingerprint == first.splits["train"].fingerprint


def test_two_views_of_one_mapped_file_are_told_apart():
    datasets.Dataset.from_list(numbered(range(4))).save_to_disk("saved")
    dataset = settled(datasets.load_from_disk("saved"))

    assert [numbers(prepare(dataset.select(part))) for part in ([0, 1], [2, 3])] == [[0, 1], [2, 3]]


def test_a_touched_file_is_hashed_once_and_not_parsed(calls):
    prepare(settled(written("rows.jsonl", range(5))))
    Path("rows.jsonl").touch()
    calls.clear()

    prepare(settled("rows.jsonl"))
    prepare("rows.jsonl")

    assert calls == {"fingerprint": 1}


def test_an_edit_that_keeps_the_size_and_time_of_a_known_file_is_seen():
    prepare(settled(written("rows.jsonl", [1, 2])))
    before = Path("rows.jsonl").stat()

    os.utime(written("rows.jsonl", [1, 3]), ns=(before.st_atime_ns, before.st_mtime_ns))

    assert numbers(prepare(settled("rows.jsonl"))) == [1, 3]


@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("changes_before_reading", [False, True])
def test_a_file_that_changes_meanwhile_is_never_cached_under_another_hash(
    is_settled, changes_before_reading, monkeypatch, capsys
):
    prepare(written("rows.jsonl", [5, 6]))  # An entry for a file of this size has the next one hashed first.
    written("rows.jsonl", [1, 2])
    rows = FileTable.rows

    def changing(table, log):
        monkeypatch.setattr(FileTable, "rows", rows)
        read = [] if changes_before_reading else list(rows(table, log))
        written("rows.jsonl", [3, 4])
        return iter(read or rows(table, log))

    monkeypatch.setattr(FileTable, "rows", changing)

    assert numbers(prepare(settled("rows.jsonl") if is_settled else "rows.jsonl")) == [3, 4]
    assert "rows.jsonl: it changed while it was read" in capsys.readouterr().err
    assert numbers(prepare(written("rows.jsonl", [1, 2]))) == [1, 2]


def test_a_file_that_keeps_growing_is_refused_and_leaves_no_entry(monkeypatch):
    rows = FileTable.rows
    sizes = iter(range(3, 99))

    def growing(table, log):
        written("rows.jsonl", range(next(sizes)))
        return rows(table, log)

    monkeypatch.setattr(FileTable, "rows", growing)

    with pytest.raises(UserError, match=r"rows\.jsonl changed each of the 3 times that it was read"):
        prepare({"path": written("rows.jsonl", range(2)), "sample": 2})
    assert not entry_files()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "damage",
    [Path.unlink, overwrite_middle, lambda file: os.truncate(file, 3), lambda file: file.write_text("{}")],
    ids=["deleted", "overwritten", "cut", "replaced"],
)
def test_damage_to_any_file_of_an_entry_has_it_made_again(damage, is_large, request, capsys):
    if is_large:
        request.getfixturevalue("large_files")
    path = written("rows.jsonl", range(6), completion=lambda number: "a" * number)
    expected = prepare(path).splits["train"].fingerprint
    assert len(entry_files()) > 5

    for file in entry_files():
        damage(file)
        prepared = prepare(path)
        assert (numbers(prepared), prepared.splits["train"].fingerprint) == ([1, 2, 3, 4, 5], expected)
        assert "its cached tokens were damaged, and are made again" in capsys.readouterr().err, file.name


def test_damage_that_leaves_no_trace_in_the_time_is_found_on_reading_and_mended_at_the_next_start(large_files):
    prepare(written("rows.jsonl", range(5)))
    (file,) = Path("cache").rglob("tokens.bin")
    before = file.stat()
    overwrite_middle(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(UserError, match="its cached tokens are damaged; repeat the command"):
        numbers(prepare("rows.jsonl"))
    assert numbers(prepare("rows.jsonl")) == list(range(5))


def test_a_copied_cache_is_used(calls, large_files, monkeypatch):
    prepare(written("rows.jsonl", range(5)))
    shutil.copytree("cache", "copy", copy_function=shutil.copyfile)
    monkeypatch.setenv("LIT_LLM_CACHE", "copy")

    assert numbers(prepare("rows.jsonl")) == list(range(5))
    assert calls["rows"] == 1


def test_a_read_only_cache_that_holds_the_entry_is_read(calls, make_read_only, capsys):
    prepare(written("rows.jsonl", range(5)))
    Path("rows.jsonl").touch()
    make_read_only()

    assert numbers(prepare(settled("rows.jsonl"))) == list(range(5))
    assert calls["rows"] == 1
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("holds", ["nothing", "other rows", "a damaged entry"])
def test_a_read_only_cache_without_the_entry_gives_a_warning_and_the_rows(holds, make_read_only, capsys):
    if holds != "nothing":
        prepare(written("rows.jsonl", range(9 if holds == "other rows" else 5)))
    if holds == "a damaged entry":
        entry_files()[0].unlink()
    make_read_only()

    assert numbers(prepare(written("rows.jsonl", range(5)))) == list(range(5))
    assert "Warning: rows.jsonl: the cache cannot be written" in capsys.readouterr().err


def test_a_full_cache_is_named_and_keeps_no_half_of_an_entry():
    path = written("rows.jsonl", range(400))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be written to the cache \(.*cache/tokens: .*set LIT_LLM_CACHE"):
            prepare(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert not entry_files()
    assert len(numbers(prepare(path))) == 400


def test_a_cache_that_is_no_folder_is_named():
    Path("cache").touch()

    with pytest.raises(UserError, match=r"cannot be written to the cache \(.*cache.*: Not a directory\)"):
        prepare(written("rows.jsonl", range(5)))
