import re
from types import SimpleNamespace

from lit_llm.callbacks import progress


def test_the_time_left_follows_the_recent_speed(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer = SimpleNamespace(global_step=0, callback_metrics={"train/loss": 1.0, "perf/tokens_per_second": 1.0})
    module = SimpleNamespace(total_steps=200)
    bar = progress.StepProgress()
    bar.on_train_start(trainer, module)

    for seconds in [1] * 100 + [15] * 10 + [1] * 30:
        clock.now += seconds
        trainer.global_step += 1
        bar.on_train_batch_end(trainer, module)

    left = dict(re.findall(r"step (\d+)/200 .* (\S+) left", capsys.readouterr().out))
    assert [left["100"], left["110"], left["140"]] == ["0:01:40", "0:22:30", "0:01:00"]
