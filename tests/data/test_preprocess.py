import json
import multiprocessing
import os
from pathlib import Path

import pytest

from lit_llm import UserError
from lit_llm.data.reading.file_table import FileTable
from tests import tiny
from tests.data.preparing import numbered, numbers, prepare, texts, written

MANY = 2600  # enough rows to be shared out among workers
FORK = multiprocessing.get_context("fork")
PATIENCE = 60  # seconds, which only a failing test waits


@pytest.fixture
def readings(monkeypatch):
    """Counts how often a file is read, in this process and its children."""
    count = FORK.Value("i", 0)
    rows = FileTable.rows

    def counted(table, note):
        count.value += 1
        return rows(table, note)

    monkeypatch.setattr(FileTable, "rows", counted)
    return count


@pytest.fixture
def in_child():
    """Starts a function in a process, which does not outlive the test."""
    children = []

    def start(function):
        children.append(FORK.Process(target=function))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


def cores(monkeypatch, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)


def stalled_writer(in_child, monkeypatch):
    """A process that has tokenised most of rows.jsonl, and the event that lets it finish."""
    stalled = FORK.Event()
    resume = FORK.Event()
    rows = FileTable.rows

    def stalling(table, note):
        yield from rows(table, note)
        stalled.set()
        resume.wait(PATIENCE)

    with monkeypatch.context() as patch:
        cores(patch, 2)
        patch.setattr(FileTable, "rows", stalling)
        writer = in_child(lambda: prepare("rows.jsonl"))
    assert stalled.wait(PATIENCE)
    return writer, resume


def test_a_second_start_parses_nothing_and_reports_the_same(readings, capsys):
    Path("rows.csv").write_bytes("prompt;completion\ncafé;<|end|>\nq;\n".encode("cp1252"))
    first = texts(prepare("rows.csv"))
    said = capsys.readouterr().err

    assert texts(prepare("rows.csv")) == first
    assert capsys.readouterr().err == said
    assert readings.value == 1
    assert all(fact in said for fact in ("1252", "no answer: 1", "special token"))


def test_settings_that_leave_the_ids_alone_share_an_entry(readings):
    prepare(written("rows.jsonl", range(5)))
    os.utime("rows.jsonl", (0, 0))

    prepare({"path": "rows.jsonl", "name": "mine", "weight": 2}, holdout=1, global_batch_size=3, share_prefixes=False)

    assert readings.value == 1


def test_a_file_that_changed_but_kept_its_size_and_time_is_read_again():
    prepare(written("rows.jsonl", [1, 2]))
    before = Path("rows.jsonl").stat()
    os.utime(written("rows.jsonl", [1, 3]), ns=(before.st_atime_ns, before.st_mtime_ns))

    assert numbers(prepare("rows.jsonl")) == [1, 3]


def test_files_that_join_a_folder_are_read_or_reported(capsys):
    Path("set").mkdir()
    written("set/a.jsonl", [1])
    prepare("set")

    written("set/b.jsonl", [2])
    assert numbers(prepare("set")) == [1, 2]
    Path("set/c.xls").touch()
    prepare("set")
    assert "left out what does not look like data: c.xls" in capsys.readouterr().err


def test_a_changed_template_file_or_variable_gives_new_tokens():
    path = written("rows.jsonl", [1])
    for mark, variable in ("ax", "bx", "by"):
        Path("own.jinja").write_text(mark + "{{ variable }}" + tiny.TEMPLATE)
        (text,) = texts(prepare(path, chat_template="own.jinja", chat_template_kwargs={"variable": variable}))
        assert text.startswith(f"{mark}{variable}<|user|>")


def test_a_changed_tokenizer_gives_new_tokens():
    tokenizer = tiny.tokenizer()
    path = written("rows.jsonl", [1])
    prepare(path, tokenizer)

    tokenizer.add_tokens(["a1"])

    assert tokenizer.convert_tokens_to_ids("a1") in prepare(path, tokenizer).splits["train"][0].sequences[0].ids


@pytest.mark.parametrize(
    ("source", "settings", "expected"),
    [
        ({}, {"max_length": 7}, ["<|user|>q1<|end|>\n<|assistant|>a", "<|user|>q2<|end|>\n<|assistant|>a"]),
        ({"exclude_if": "odd"}, {}, ["<|user|>q2<|end|>\n<|assistant|>a2<|end|>\n"]),
        ({"format": "text", "columns": {"text": "prompt"}}, {}, ["q1<|end|>", "q2<|end|>"]),
    ],
)
def test_changed_settings_give_new_tokens(source, settings, expected):
    prepare(written("rows.jsonl", [1, 2], odd=lambda number: number % 2))

    assert texts(prepare({"path": "rows.jsonl"} | source, **settings)) == expected


def test_rows_that_were_skipped_once_stop_a_run_that_does_not_skip():
    Path("rows.jsonl").write_text(json.dumps(numbered([1])[0]) + "\n{broken\n")
    prepare({"path": "rows.jsonl", "skip_bad_rows": True})

    with pytest.raises(UserError, match=r"rows\.jsonl, line 2"):
        prepare("rows.jsonl")


@pytest.mark.parametrize("pattern", ["*.arrow", "*.json"])
def test_a_damaged_entry_is_made_again(pattern, capsys):
    prepare(written("rows.jsonl", range(5)))
    (file,) = Path("cache").rglob(pattern)
    os.truncate(file, file.stat().st_size // 2)

    assert numbers(prepare("rows.jsonl")) == list(range(5))
    assert "damaged" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("count", "platform"), [(1, "linux"), (3, "linux"), (3, "darwin")])
def test_one_core_processes_and_threads_all_give_the_rows_in_order(count, platform, monkeypatch):
    cores(monkeypatch, count)
    monkeypatch.setattr("lit_llm.data.workers.sys", type("System", (), {"platform": platform}))
    path = written("rows.jsonl", range(MANY), completion=lambda number: "a" * (number % 7))

    prepared = prepare(path)

    chats = [f"<|user|>q{n}<|end|>\n<|assistant|>{'a' * (n % 7)}<|end|>\n" for n in range(MANY) if n % 7]
    assert texts(prepared) == chats
    assert [status.line for status in prepared.corpora[0].dropped_or_truncated()] == list(range(1, MANY + 1, 7))


@pytest.mark.slow
def test_workers_report_the_first_bad_row_and_leave_no_entry(monkeypatch):
    cores(monkeypatch, 3)
    path = written("rows.jsonl", range(MANY))
    lines = Path(path).read_text().splitlines()
    lines[999] = lines[1000] = "{broken"
    Path(path).write_text("\n".join(lines))

    with pytest.raises(UserError, match=r"rows\.jsonl, line 1000: "):
        prepare(path)

    assert not list(Path("cache").rglob("*.arrow"))
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_killed_writer_leaves_neither_half_an_entry_nor_a_held_lock(in_child, monkeypatch):
    written("rows.jsonl", range(MANY))
    writer, _ = stalled_writer(in_child, monkeypatch)
    assert list(Path("cache").rglob("*.arrow"))
    writer.kill()

    successor = in_child(lambda: prepare("rows.jsonl"))
    successor.join(PATIENCE)

    assert successor.exitcode == 0
    assert numbers(prepare("rows.jsonl")) == list(range(MANY))
    assert len(list(Path("cache").rglob("*.arrow"))) == 1


@pytest.mark.slow
def test_a_second_process_says_that_it_waits_and_takes_the_firsts_work(in_child, readings, monkeypatch):
    written("rows.jsonl", range(MANY))
    writer, resume = stalled_writer(in_child, monkeypatch)
    said = []
    monkeypatch.setattr("lit_llm.terminal.note", lambda text: (said.append(text), resume.set()))

    assert numbers(prepare("rows.jsonl")) == list(range(MANY))

    writer.join(PATIENCE)
    assert (writer.exitcode, readings.value) == (0, 1)
    assert said[0] == "rows.jsonl: waiting for another process that is tokenising it"
