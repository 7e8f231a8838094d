import csv
import json
from pathlib import Path

import pytest

from lit_llm import SFTData, SFTModule
from lit_llm.tracking.csv_logger import CsvLogger
from lit_llm.tracking.trackers import Trackers
from tests.running import Curves, trainer


def written():
    return Path("run/metrics.csv").read_text()


def test_a_fit_gives_a_row_for_each_step_with_its_validation(llama, rows):
    curves = Curves()
    data = SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=4)
    loggers = [*Trackers({"csv": True}, "run").loggers, curves]

    trainer(logger=loggers, val_check_interval=2).fit(SFTModule(llama), datamodule=data)

    table = list(csv.DictReader(written().splitlines()))
    assert [row["step"] for row in table] == ["1", "2", "3"]
    assert list(curves.points["val/loss"]) == [2]
    for tag, points in curves.points.items():
        assert {int(row["step"]): float(row[tag]) for row in table if row[tag]} == pytest.approx(points, rel=1e-8)


def test_the_file_is_complete_after_every_call():
    logger = CsvLogger("run")
    for metrics, step, expected in [
        ({"loss": 0.125}, 1, "step,loss\n1,0.125\n"),
        ({"loss": 0.125}, 2, "step,loss\n1,0.125\n2,0.125\n"),
        ({"loss": 2}, 2, "step,loss\n1,0.125\n2,2\n"),
        ({"a,b": float("nan")}, 2, 'step,loss,"a,b"\n1,0.125,\n2,2,nan\n'),
        ({"a,b": 5}, 1, 'step,loss,"a,b"\n1,0.125,5\n2,2,nan\n'),
        ({"loss": 1e-7}, None, 'step,loss,"a,b"\n1,0.125,5\n2,2,nan\n3,1e-07,\n'),
    ]:
        logger.log_metrics(metrics, step)
        assert written() == expected


@pytest.mark.parametrize(
    ("resumed_at", "step", "expected"),
    [(2, 3, "1,1\n2,2\n3,9\n"), (None, 3, "1,1\n2,2\n3,9\n"), (2, 5, "1,1\n2,2\n5,9\n"), (0, 2, "2,9\n")],
)
def test_a_resume_drops_the_steps_beyond_its_checkpoint_and_a_torn_line(resumed_at, step, expected):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("step,loss\n1,1\n2,2\n3,3\n4,4\n1")

    CsvLogger("run", resumed_at).log_metrics({"loss": 9}, step)

    assert written() == f"step,loss\n{expected}"


def test_texts_stay_as_they_are_and_follow_a_resume():
    first = CsvLogger("run", 0)
    first.log_text("samples/0", '=1+1,\n"é"', 1)
    first.log_text("samples/0", "lost", 2)

    CsvLogger("run", 1).log_text("samples/0", "again", 2)

    assert list(map(json.loads, Path("run/texts.jsonl").read_text().splitlines())) == [
        {"step": 1, "tag": "samples/0", "text": '=1+1,\n"é"'},
        {"step": 2, "tag": "samples/0", "text": "again"},
    ]


def test_a_file_that_cannot_be_written_warns_once_and_is_written_again_later(capfd):
    logger = CsvLogger("run")
    logger.log_metrics({"loss": 1}, 1)
    Path("run").rename("away")
    Path("run").write_text("in the way")
    logger.log_metrics({"loss": 2}, 2)
    logger.log_metrics({"loss": 3}, 3)
    Path("run").unlink()
    Path("away").rename("run")

    logger.log_metrics({"loss": 4}, 4)

    assert written() == "step,loss\n1,1\n4,4\n"
    assert capfd.readouterr().err.count("metrics.csv could not be written") == 1
