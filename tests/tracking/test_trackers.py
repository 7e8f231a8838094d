"""What training sees of a tracker, with a fake wandb that fails on request."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from enum import Enum
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from lit_llm import SFTData, SFTModule, UserError
from lit_llm.tracking.trackers import Trackers
from tests.running import Curves, trainer

TOKEN = "hf_" + "Abc123" * 6
CLIENT = """
import json, os, signal, time

def called(name, detail):
    print("wandb: noise", os.environ["HF_TOKEN"])
    where, _, fault = os.environ.get("FAULT", "").partition(" ")
    if where == name and fault == "raises" and detail != 1:
        raise ConnectionError(f"refused {os.environ['HF_TOKEN']}")
    if where == name and fault == "hangs":
        time.sleep(1000)
    if where == name and fault == "freezes":
        os.kill(os.getpid(), signal.SIGSTOP)
    if where == name and fault == "crashes":
        os._exit(3)
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps([name, detail]) + "\\n")

class Run:
    offline, url = False, "https://tracker.test/run"
    def log(self, values, step): called("log", step)
    def log_artifact(self, artifact): called("log_artifact", None)
    def finish(self, exit_code): called("finish", exit_code)

class Artifact:
    def __init__(self, *_, **__): pass
    add_dir = add_file = __init__

def init(id, config, **_):
    called("init", {"id": id, "config": config, "pid": os.getpid()})
    return Run()

Settings = teardown = dict
"""


@pytest.fixture(autouse=True)
def fake_wandb(sealed, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/wandb.py").write_text(CLIENT)
    monkeypatch.syspath_prepend(tmp_path / "site")
    os.environ["HF_TOKEN"] = TOKEN


def calls(name):
    lines = Path("calls.jsonl").read_text().splitlines() if Path("calls.jsonl").exists() else []
    return [detail for called, detail in map(json.loads, lines) if called == name]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


def children():
    return {child.pid for child in psutil.Process().children() if is_alive(child.pid)}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def log(trackers, *steps):
    for step in steps:
        trackers.loggers[0].log_metrics({"train/loss": 0.5}, step)


def fit(llama, loggers, ckpt_path=None, **settings):
    data = SFTData("chats.jsonl", global_batch_size=4)
    trainer(logger=loggers, **settings).fit(SFTModule(llama), datamodule=data, ckpt_path=ckpt_path)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("init raises", "refused ***"),
        ("log raises", "refused ***"),
        ("finish raises", "refused ***"),
        ("log crashes", "ended with code 3"),
        ("init hangs", " 0.3 s"),
        ("log hangs", " 0.3 s"),
        ("log freezes", " 0.3 s"),
        ("finish hangs", " 0.3 s"),
    ],
)
def test_an_outage_warns_once_and_leaves_no_process(fault, reason, capfd):
    os.environ["FAULT"] = fault
    others = children()

    with Trackers({"wandb": True, "timeout": 0.3 if "0.3" in reason else 60}, "run") as trackers:
        for step in range(1, 6):
            trackers.loggers[0].log_metrics({"more than a pipe holds" * 5000: 0.5}, step)

    assert eventually(lambda: children() <= others)
    printed = "".join(capfd.readouterr())
    assert printed.count("Warning: Weights & Biases") == 1 and reason in printed
    assert "noise" not in printed and TOKEN not in printed


def test_training_goes_on_while_the_tracker_hangs(llama, rows, capfd):
    os.environ["FAULT"] = "log hangs"
    curves = Curves()
    trackers = Trackers({"wandb": True, "timeout": 0.3}, "run")

    fit(llama, [*trackers.loggers, curves])

    assert list(curves.points["train/loss"]) == [1, 2, 3]
    assert eventually(lambda: "has not answered" in capfd.readouterr().err)
    trackers.close()
    assert "Warning" not in capfd.readouterr().err


def test_after_a_failed_call_the_later_ones_are_made_and_the_log_has_no_token():
    os.environ["FAULT"] = "log raises"

    with Trackers({"wandb": True}, "run") as trackers:
        log(trackers, 2, 1)

    assert (calls("log"), calls("finish")) == ([1], [0])
    kept = Path("run/tracking/wandb.log").read_text()
    assert "wandb: noise ***" in kept and "ConnectionError: refused ***" in kept and TOKEN not in kept


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_artifacts_that_did_not_arrive_give_a_warning(fault, capfd):
    os.environ["FAULT"] = f"log_artifact {fault}"

    with Trackers({"wandb": True, "artifacts": True, "timeout": 0.3 if fault == "hangs" else 60}, "run") as trackers:
        trackers.log_artifacts(["site"])

    assert capfd.readouterr().err.count("Warning: Weights & Biases may lack the artifacts") == 1


def test_an_interrupt_closes_the_run_as_failed():
    with pytest.raises(KeyboardInterrupt), Trackers({"wandb": True}, "run") as trackers:
        log(trackers, 1)
        assert eventually(lambda: calls("log"))
        os.kill(calls("init")[0]["pid"], signal.SIGTERM)  # as a scheduler does to every process
        log(trackers, 2)
        raise KeyboardInterrupt

    assert (calls("log"), calls("finish")) == ([1, 2], [1])


@pytest.mark.slow
def test_in_a_stock_trainer_the_checkpoint_decides_whether_the_run_is_continued(llama, rows):
    for steps, start in ((1, None), (2, "saved/last.ckpt"), (1, None)):
        logger = pickle.loads(pickle.dumps(Trackers({"wandb": True}, "run").loggers[0]))
        saving = ModelCheckpoint("saved", "last", every_n_train_steps=1, enable_version_counter=False)
        fit(llama, logger, start, max_steps=steps, callbacks=saving, enable_checkpointing=True)
        logger.close()

    first, resumed, fresh = (call["id"] for call in calls("init"))
    assert first == resumed != fresh
    assert calls("log") == [1, 2, 1]


def test_hyperparameters_join_the_config_without_their_secrets():
    (logger,) = Trackers({"wandb": True}, "run", config={"seed": 7}).loggers

    logger.log_hyperparams({"folder": Path("here"), "api_key": "k", "client": ValueError("token='abc'")})
    logger.log_metrics({}, 1)
    logger.close()

    assert calls("init")[0]["config"] == {"seed": 7, "folder": "here", "client": "token=***"}


def test_the_worker_imports_no_torch_and_gets_only_plain_values():
    code = "import sys, lit_llm.tracking.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0

    unpicklable = Enum("Local", {"FIT": "fit"}, type=str).FIT
    with Trackers({"wandb": True}, "run", config={"stage": unpicklable}) as trackers:
        log(trackers, 1)

    assert calls("init")[0]["config"] == {"stage": "fit"}


def test_only_the_first_rank_starts_or_writes_anything(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)

    with Trackers({"wandb": True, "csv": True, "artifacts": True}, "run") as trackers:
        for logger in trackers.loggers:
            logger.log_metrics({"train/loss": 0.5}, 1)
            logger.log_text("samples/0", "seven", 1)
        trackers.log_artifacts(["site"])

    assert not Path("run").exists() and not calls("init")


def test_a_run_folder_that_cannot_be_written_stops_nothing(capfd):
    Path("run").write_text("a file")

    with Trackers({"wandb": True}, "run") as trackers:
        log(trackers, 1, 2)

    assert capfd.readouterr().err.count("Weights & Biases could not be started") == 1


@pytest.mark.parametrize("tracker", ["trackio", "wandb", "swanlab"])
def test_a_missing_client_gets_its_install_command(tracker, monkeypatch):
    monkeypatch.setitem(sys.modules, tracker, None)

    with pytest.raises(UserError, match=rf"tracking.{tracker} needs {tracker}.*pip install -e '.\[{tracker}\]'"):
        Trackers({tracker: True}, "run")


@pytest.mark.slow
def test_when_training_is_killed_the_tracker_closes_its_run_and_the_csv_file_is_whole():
    script = """
import os, time
from lit_llm.tracking.trackers import Trackers
for logger in Trackers({"wandb": True, "csv": True}, "run").loggers:
    logger.log_metrics({"train/loss": 0.5}, 1)
    logger.log_metrics({"train/loss": 0.25}, 2)
while not os.path.exists("calls.jsonl"):
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    ended = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})

    assert ended.returncode == -9
    assert eventually(lambda: not is_alive(calls("init")[0]["pid"]))
    assert (calls("log"), calls("finish")) == ([1, 2], [1])
    assert Path("run/metrics.csv").read_text() == "step,train/loss\n1,0.5\n2,0.25\n"


@pytest.mark.slow
def test_two_ranks_make_one_run_that_ends_with_them(llama, rows):
    strategy = "ddp_spawn" if torch.cuda.is_available() else "ddp_fork"  # which spares the ranks their imports
    fit(llama, Trackers({"wandb": True}, "run").loggers, devices=2, strategy=strategy)

    assert (len(calls("init")), calls("log"), calls("finish")) == (1, [1, 2, 3], [0])
