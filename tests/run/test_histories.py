"""Random histories of a run folder, each start judged against an unbroken run."""

import contextlib
import io
import os
import random
import re
import signal
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import pytest
import torch

from tests import ranks, tiny
from tests.running import command, contents, rarely, weights

pytestmark = pytest.mark.usefixtures("rows")

# For each flag, its values and the word by which a message names it.
SETTINGS = {
    "--model.optimizer.lr": ([0.1, 0.3], "lr"),
    "--model.optimizer.weight_decay": ([0, 0.1], "weight_decay"),
    "--model.schedule.name": (["cosine", "constant"], "schedule"),
    "--trainer.gradient_clip_val": ([1.0, 0.5], "gradient_clip_val"),
    "--data.global_batch_size": ([4, 3], "global_batch_size"),
    "--data.val_sources": (["chats.jsonl", "others.jsonl"], "validation rows"),
    "--validation.every_n_steps": ([2, 3], "every_n_steps"),
    "--seed_everything": ([42, 7], "seed_everything"),
    "--model.tuning": (["Full", "LoRA"], "tuning"),
    "--trainer.max_epochs": ([2, 1, 3], "max_epochs"),
    "--trainer.max_steps": ([-1, 2, 5, 7], "max_steps"),
    "--trainer.limit_train_batches": ([1.0, 2], "limit_train_batches"),
}
NEVER_REFUSED = {"--model.optimizer.lr", "--model.schedule.name", "--trainer.max_epochs", "--trainer.max_steps"}
EVENTS = [
    "start",
    "stop",
    "kill",
    "out of time",
    "extend",
    "fast dev run",
    "limited",
    "change",
    "change",
    "change back",
]


class Killed(BaseException):
    pass


class Cut(L.Callback):
    """Stops or kills the run in the step that the environment names."""

    def on_train_batch_start(self, trainer, *_):
        if os.environ.get("CUT") == f"stop {trainer.global_step + 1}":
            os.kill(os.getpid(), signal.SIGTERM)

    def on_before_optimizer_step(self, trainer, *_):
        if os.environ.get("CUT") == f"kill {trainer.global_step + 1}":
            if trainer.world_size > 1:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Killed


def flags(settings):
    return " ".join(f"{flag}={value}" for flag, value in settings.items())


def start(line, count=1, cut=""):
    """The exit code, or None after a kill; and all that was printed."""
    os.environ["CUT"] = cut
    if count > 1:
        code, _ = ranks.finish(ranks.start_ranks(count, line))
        return None if code < 0 else code, ranks.output(count)
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            return command(line), said.getvalue()
        except Killed:
            return None, said.getvalue()


def last_step():
    last = Path("run/checkpoints/last.ckpt")
    return torch.load(last, mmap=True)["global_step"] if last.exists() else 0


@dataclass
class History:
    fixed: str
    settings: dict
    trained_with: list = field(default_factory=list)  # the settings of each start whose steps the checkpoint holds
    unbroken: dict = field(default_factory=dict)

    def unbroken_weights(self):
        key = flags(self.settings)
        if key not in self.unbroken:
            folder = f"unbroken-{len(self.unbroken)}"
            assert start(f"{self.fixed} {key} --trainer.default_root_dir {folder}")[0] == 0
            self.unbroken[key] = weights(folder)
        return self.unbroken[key]

    def outcome(self, extra, count, cut):
        before = contents("run")
        step_before = last_step()
        line = f"{self.fixed} {flags(self.settings)} {extra} --trainer.default_root_dir run --ckpt_path last"
        code, said = start(line, count, cut)
        changed = {flag for earlier in self.trained_with for flag in earlier if earlier[flag] != self.settings[flag]}
        words = "|".join(SETTINGS[flag][1] for flag in changed)
        is_named = bool(changed) and re.search(rf"({words})\b.* was .* and is ", said)
        if last_step() != step_before:
            self.trained_with.append(dict(self.settings))

        if code == 1:
            assert is_named and changed - NEVER_REFUSED and "Traceback" not in said, said
            assert contents("run") == before
            return "refused"
        if code != 0:
            assert code in (None, 143) and cut, said
            return "cut short"
        if "fast_dev_run" in extra:
            assert contents("run") == before
            return "left alone"
        if "max_time ran out" in said:
            assert last_step() == step_before + 1
            return "cut short"
        found = weights("run")
        expected = self.unbroken_weights()
        if all(torch.allclose(found[name], expected[name], rtol=0, atol=2e-5) for name in expected):
            return "unbroken"
        assert is_named, said
        return "named"


def play(seed, model, most_ranks):
    draw = random.Random(seed)
    tiny.write("others.jsonl", tiny.chats(3, seed=1))
    fixed = f"""fit --model.pretrained {model} --data.sources chats.jsonl --model.optimizer.name sgd
        --model.optimizer.momentum 0.9 --export.compare false --trainer.callbacks+={__name__}.Cut
        --checkpoint.every_n_steps {draw.choice([1, 2, 3])} --export.checkpoint {draw.choice(["last", "best"])}
        --validation.patience {draw.choice([1, 9])}"""
    history = History(fixed, {flag: values[0] for flag, (values, _) in SETTINGS.items()})
    outcomes = Counter()
    for event in [*draw.choices(EVENTS, k=4), "start"]:
        standing = dict(history.settings)
        extra = {"fast dev run": "--trainer.fast_dev_run true", "out of time": "--trainer.max_time '{microseconds: 1}'"}
        if event == "change back" and history.trained_with:
            history.settings = dict(history.trained_with[0])
        elif event in ("change", "extend"):
            flag = draw.choice(list(SETTINGS) if event == "change" else ["--trainer.max_epochs", "--trainer.max_steps"])
            history.settings[flag] = draw.choice([one for one in SETTINGS[flag][0] if one != standing[flag]])
        elif event == "limited":
            history.settings["--trainer.limit_train_batches"] = 2
        cut = f"{event} {last_step() + draw.randint(1, 3)}" if event in ("stop", "kill") else ""
        outcome = history.outcome(extra.get(event, ""), draw.randint(1, most_ranks), cut)
        print(event, history.settings, outcome)
        outcomes[outcome] += 1
        if event == "limited" or outcome == "refused":
            history.settings = standing
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "most_ranks"),
    [(0, 1), (1, 1), (2, 1), (3, 2), *(rarely(seed, 2 if seed % 5 == 0 else 1) for seed in range(4, 100))],
)
def test_every_start_reaches_the_unbroken_run_or_is_refused_or_names_the_change(
    seed, most_ranks, llama, record_property
):
    outcomes = play(seed, llama, most_ranks)

    record_property("outcomes", dict(outcomes))
    assert outcomes.total() == 5
