import pytest
from transformers import AutoModelForCausalLM

from lit_llm import SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit


@pytest.mark.slow
def test_workers_serve_the_steps_of_every_epoch_in_order(llama, rows):
    module, expected = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama)
    loader = {"workers": 2, "prefetch": 1, "pin_memory": False}
    data = SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=2, shuffle=False, loader=loader)

    curves = fit(module, data, max_epochs=2)

    assert_same_run(curves, module.model, plain.train(expected, rows * 2, 2), expected)
    assert curves["val/loss"][-1] == pytest.approx(plain.sft_loss(expected, rows).item(), abs=1e-5)


def test_steps_by_tokens_take_the_rows_that_fit_before_sharing(llama, rows):
    model, steps = AutoModelForCausalLM.from_pretrained(llama), [[]]
    for row in rows:
        if sum(len(plain.encode(one["messages"])[0]) for one in [*steps[-1], row]) > 300:
            steps.append([])
        steps[-1].append(row)

    curves = fit(SFTModule(llama, optimizer={"lr": 0}), SFTData("chats.jsonl", global_batch_tokens=300, shuffle=False))

    assert curves["train/loss"] == pytest.approx([plain.sft_loss(model, step).item() for step in steps], abs=1e-5)


def test_a_row_that_truncation_leaves_nothing_to_score_is_counted_and_spoils_no_step(llama, rows):
    late = {"messages": [{"role": "user", "content": "why " * 100}, {"role": "assistant", "content": "not"}]}
    data = SFTData(tiny.write("late.jsonl", [late, *rows[:2]]), max_length=300, global_batch_size=1, shuffle=False)
    module, expected = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama)

    curves = fit(module, data)

    assert_same_run(curves, module.model, plain.train(expected, rows[:2], 1), expected)
    assert data.prepared.account.dropped == {"nothing to score within max_length": 1}


@pytest.mark.parametrize("loader", [{"workers": -1}, {"prefetch": 2}, {"workers": 1, "prefetch": 0}, {"threads": 1}])
def test_loader_settings_that_cannot_apply_are_refused(loader):
    with pytest.raises(UserError, match=f"loader.*{[*loader][-1]}"):
        SFTData("chats.jsonl", loader=loader)
