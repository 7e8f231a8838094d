"""The real clients: offline, and against a server on loopback that is down."""

import json
import os
import re
import sys
import time
from pathlib import Path

import lightning as L
import pytest

from lit_llm import SFTData, SFTModule
from lit_llm.tracking.trackers import Trackers
from tests import tiny
from tests.running import Curves, trainer
from tests.tracking import stored
from tests.tracking.stored import READERS

pytestmark = pytest.mark.slow

ALL = dict.fromkeys(READERS, True) | {"folder": "kept", "project": "trials"}
TOKEN = "hf_" + "Abc123" * 6
KEY = "0a1b2c3d" * 5
ANSWER = "<b>seven</b> ``` *é*"
SHOWN_AS = {
    "trackio": f"````\n{ANSWER}\n````",
    "wandb": "&lt;b&gt;seven&lt;/b&gt; ``` *é*",
    "swanlab": ANSWER,
}


def files_with(secret):
    return [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def log_until_warned(trackers, capfd):
    printed = ""
    step = 0
    while "Warning" not in printed and step < 1200:
        step += 1
        trackers.loggers[0].log_metrics({"train/loss": 0.5}, step)
        time.sleep(0.05)
        printed += capfd.readouterr().err
    return printed, step


def test_a_fit_reaches_every_tracker_without_secrets_client_output_or_network(llama, rows, server, capfd, monkeypatch):
    os.environ.update(HF_TOKEN=TOKEN, WANDB_API_KEY=KEY, SWANLAB_API_KEY=KEY)
    for arguments in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, arguments, ["lit-llm", "fit", f"--data.sources=https://me:{KEY}@host/rows"])
    config = {"seed": 7, "data": {"sources": [{"path": "owner/rows", "token": TOKEN}]}}
    others = tiny.write("others.jsonl", tiny.chats(2, seed=1))
    data = SFTData("chats.jsonl", val_sources=others, global_batch_size=4)
    curves = Curves()
    module = SFTModule(llama)

    with Trackers(ALL | {"offline": True, "artifacts": True, "name": "first try"}, "run", config) as trackers:
        trainer(logger=[curves, *trackers.loggers]).fit(module, datamodule=data)
        for logger in trackers.loggers:
            logger.log_text("samples/0", ANSWER, 3)
        module.export("run/model")
        Path("run/config.yaml").write_text("seed: 7\n")
        trackers.log_artifacts(["run/config.yaml", "run/adapter", "run/model"])

    assert list(curves.points["train/loss"]) == [1, 2, 3]
    for tracker, read in READERS.items():
        kept = read("kept")
        assert [run[:2] for run in kept.runs] == [("trials", "first try")], tracker
        assert {tag: dict(points) for tag, points in kept.points.items()} == curves.points, tracker
        assert kept.config == {"seed": 7, "data": {"sources": [{"path": "owner/rows"}]}}, tracker
        assert [(tag, step, SHOWN_AS[tracker] in text) for tag, step, text in kept.texts] == [("samples/0", 3, True)]
        assert kept.files == {"config.yaml", *(file.name for file in Path("run/model").iterdir())}, tracker
        assert all(kept.succeeded), tracker
    assert files_with(TOKEN) == files_with(KEY) == server.asked == []
    printed = "".join(capfd.readouterr())
    assert "wandb sync" in printed and "swanlab sync" in printed and "trackio show --project trials" in printed
    assert not re.findall(r"(?:wandb:|swanlab:|\* Trackio|Warning).*", printed)


def test_a_resumed_run_continues_the_same_run_of_every_tracker():
    def attempt(resumed_at, steps):
        trackers = Trackers(ALL | {"offline": True, "config": False}, "run", {"seed": 7}, resumed_at)
        for logger in trackers.loggers:
            for step in steps:
                logger.log_metrics({"train/loss": 1 / step}, step)
        return trackers

    attempt(0, [1, 2, 3]).close(succeeded=False)
    with attempt(2, [3, 4]) as trackers:
        trackers.log_artifacts(["run"])

    for tracker, read in READERS.items():
        kept = read("kept")
        assert [name[:3] for _, name, _ in kept.runs] == ["run"], tracker
        assert dict(kept.points["train/loss"]) == {1: 1, 2: 1 / 2, 3: 1 / 3, 4: 1 / 4}, tracker
        assert not kept.config and not kept.files, tracker
    assert [step for step, _ in stored.trackio("kept").points["train/loss"]] == [1, 2, 3, 4]
    assert stored.wandb("kept").succeeded == stored.swanlab("kept").succeeded == [False, True]


def test_without_metrics_or_a_login_the_config_is_still_kept(capfd):
    module = L.LightningModule()
    module.trainer = trainer()

    with Trackers(ALL | {"metrics": False}, "run", {"seed": 7}) as trackers:
        for logger in trackers.loggers:
            logger.log_graph(module)
            logger.log_metrics({"train/loss": 0.5}, 1)
            logger.log_text("samples/0", ANSWER, 1)

    for tracker, read in READERS.items():
        kept = read("kept")
        assert (kept.config, kept.points, kept.texts) == ({"seed": 7}, {}, []), tracker
    warnings = sorted(line for line in capfd.readouterr().err.splitlines() if line.startswith("Warning"))
    assert [("API key" in line, line.split(": ")[1]) for line in warnings] == [
        (True, "SwanLab"),
        (True, "Weights & Biases"),
    ]


def test_with_the_servers_down_each_warns_once_and_the_metrics_are_kept(server, capfd):
    os.environ.update(WANDB_API_KEY=KEY, SWANLAB_API_KEY=KEY)
    options = ALL | {"trackio_url": f"{server.url}/?write_token=open-sesame", "timeout": 30}
    os.environ["WANDB_X_GRAPHQL_RETRY_MAX"] = "1"

    with Trackers(options, "run", {"tracking": options}) as trackers:
        for logger in trackers.loggers:
            logger.log_metrics({"train/loss": 0.5}, 1)

    printed = capfd.readouterr().err
    told = sorted(line.split(": ")[1] for line in printed.splitlines() if line.startswith("Warning"))
    assert told == ["SwanLab", "Trackio", "Weights & Biases"]
    for tracker, read in READERS.items():
        assert read("kept").points == {"train/loss": [(1, 0.5)]}, tracker
    assert server.asked
    assert "open-sesame" not in printed and files_with("open-sesame") == []


def test_a_trackio_server_that_fails_in_mid_run_gives_a_warning_and_gets_the_metrics_later(server, capfd):
    server.answers = {"version": {"api_version": 1}, "get_runs_for_project": {"data": []}}
    os.environ["TRACKIO_WRITE_TOKEN"] = "open-sesame"

    with Trackers({"trackio": True, "trackio_url": server.url}, "run") as trackers:
        printed, step = log_until_warned(trackers, capfd)
        server.answers |= {"bulk_log": {"data": None}, "bulk_log_system": {"data": None}}
        server.asked.clear()

    assert (printed + capfd.readouterr().err).count("Warning: Trackio: its server does not take the metrics") == 1
    sent = [json.loads(body)["kwargs"]["logs"] for path, body in server.asked if path.endswith("/bulk_log")]
    assert {row["step"] for rows in sent for row in rows} == set(range(1, step + 1))


def test_a_wandb_server_that_fails_in_mid_run_gives_a_warning_and_gets_the_metrics_later(server, capfd):
    run = {"id": "1", "name": "run", "project": {"name": "lit-llm", "entity": {"name": "me"}}}
    data = {"viewer": {"entity": "me"}, "upsertBucket": {"bucket": run}, "createRunFiles": {"files": []}}
    server.answers = {"graphql": {"data": data | {"serverInfo": {"features": []}}}}
    os.environ.update(WANDB_API_KEY=KEY, WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="0.1")

    with Trackers({"wandb": True, "timeout": 20}, "run") as trackers:
        printed, step = log_until_warned(trackers, capfd)
        server.answers["file_stream"] = {}
        server.asked.clear()

    assert f"Weights & Biases: {server.url}/me/lit-llm/runs/" in printed
    assert (printed + capfd.readouterr().err).count("Warning") == 1 and "retrying" in printed, printed
    sent = [json.loads(body).get("files", {}) for path, body in server.asked if path.endswith("/file_stream")]
    rows = [row for files in sent for row in files.get("wandb-history.jsonl", {}).get("content", [])]
    assert {json.loads(row)["_step"] for row in rows} == set(range(1, step + 1))


def test_wandb_s_own_variables_are_used_and_a_resumed_run_stays_in_its_project(monkeypatch):
    def log(step):
        with Trackers({"wandb": True, "offline": True}, "run", resumed_at=step - 1) as trackers:
            trackers.loggers[0].log_metrics({"train/loss": 0.5}, step)

    os.environ.update(WANDB_PROJECT="tickets", WANDB_NAME="second try", WANDB_RUN_ID="abc123", WANDB_DIR="kept")
    log(1)
    monkeypatch.delenv("WANDB_PROJECT")
    log(2)

    assert READERS["wandb"]("kept").runs == {("tickets", "second try", "abc123")}
