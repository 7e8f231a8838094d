import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from tests import plain, tiny
from tests.running import command, weights
from tests.strategies.runs import alone, line


def texts(tag):
    events = EventAccumulator("run/tensorboard", size_guidance={"tensors": 0}).Reload().Tensors(f"{tag}/text_summary")
    return {event.step: event.tensor_proto.string_val[0].decode() for event in events}


@pytest.mark.parametrize(("objective", "tuning"), [("sft", "rotation"), ("dpo", "lora")])
@pytest.mark.slow
def test_prompts_are_answered_at_each_validation_and_the_run_is_undisturbed(objective, tuning, rows, pairs, capsys):
    arguments = f"{line(tiny.saved('model', attention_dropout=0.2), objective, tuning)} --validation.every_n_steps 2"
    arguments += " --data.system_prompt Brief."
    asking = """--validation.prompts '["<b>why</b> [red]"]' --validation.max_new_tokens 6"""

    assert command(f"{arguments} {asking} --trainer.default_root_dir run") == 0

    assert capsys.readouterr().out.count("> <b>why</b> [red]\n") == 2
    prompt = plain.TOKENIZER.apply_chat_template(
        [{"role": "system", "content": "Brief."}, {"role": "user", "content": "<b>why</b> [red]"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    new = AutoModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=6)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert texts("samples/1").keys() == {2, 4}
    assert texts("samples/1")[4].startswith(
        f"    > <b>why</b> [red]\n    {plain.TOKENIZER.decode(new).splitlines()[0]}"
    )
    torch.testing.assert_close(weights("run"), weights(alone(arguments)), rtol=0, atol=0)
    if tuning == "rotation":
        assert texts("rotation/active").keys() == {1, 2, 3, 4}
        assert "model.layers.1.mlp: " in "".join(texts("rotation/active").values())
