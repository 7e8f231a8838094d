import torch
from lightning.pytorch.callbacks import WeightAveraging
from transformers import AutoModelForCausalLM

from lit_llm import SFTData, SFTModule
from tests import plain
from tests.running import SGD, fit


def test_lightning_s_callback_leaves_the_mean_of_the_steps_weights(llama, rows):
    module = SFTModule(llama, **SGD)
    states = []
    for steps in (1, 2):
        model = AutoModelForCausalLM.from_pretrained(llama)
        plain.train(model, rows[: 5 * steps], 5)
        states.append(model.state_dict())

    fit(module, SFTData("chats.jsonl", global_batch_size=5, shuffle=False), callbacks=[WeightAveraging()])

    expected = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    torch.testing.assert_close(module.model.state_dict(), expected, rtol=0, atol=1e-5)
