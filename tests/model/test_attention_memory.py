"""What a whole model saves for its backward pass in bf16-mixed grows with the row's tokens, and with nothing else."""

import random

import numpy as np
import pytest
import torch

from lit_llm.batch import Example, Tokens
from lit_llm.data.packing import Packer
from lit_llm.model.forward import Forward
from lit_llm.model.scoring import LogitMap
from tests import flash, tiny

pytestmark = pytest.mark.parametrize("kernel", ["sdpa", "varlen"], ids=["CPU", "CUDA's path"])


def tokens(count, seed):
    """One for each word."""
    return random.Random(seed).choices(range(256), k=count)


def example(*sequences):
    """The last five tokens of each sequence are its targets."""
    return Example(tuple(Tokens(np.int32(ids), np.arange(len(ids)) >= len(ids) - 5) for ids in sequences))


def saved_bytes(model, kernel, examples):
    """And the row's tokens. Each storage counts once, and the weights' own do not."""
    batch = Packer().pack(examples)
    forward = Forward(model.train(), kernel, LogitMap(model.config.vocab_size))
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with flash.fake_kernels(), forward.patched(), torch.autocast("cpu", torch.bfloat16), hooks:
        forward.score(batch, summed=True)
    for weight in model.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()), len(batch.input_ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 1000}), ("gemma2", {}), ("gpt_oss", {})],
    ids=["plain", "window", "soft cap", "sinks"],
)
def test_branches_behind_a_long_prompt_add_only_their_own_tokens(kernel, family, settings):
    model = tiny.model(family, **settings)
    prompt = tokens(1500, seed=0)
    branches = [example(prompt + tokens(12, seed)) for seed in range(1, 41)]

    one, _ = saved_bytes(model, kernel, branches[:1])
    forty, _ = saved_bytes(model, kernel, branches)

    assert forty <= 1.6 * one


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma2", {}), ("gpt_oss", {}), ("llama", {"attention_dropout": 0.1})],
    ids=["soft cap", "sinks", "dropout"],
)
def test_twice_the_tokens_take_twice_the_memory(kernel, family, settings):
    model = tiny.model(family, **settings)

    short, _ = saved_bytes(model, kernel, [example(tokens(500, seed=0))])
    long, _ = saved_bytes(model, kernel, [example(tokens(1000, seed=0))])

    assert long <= 2.3 * short


def test_a_chat_of_100_turns_takes_what_one_sequence_of_its_tokens_would(kernel):
    model = tiny.model()
    history = []
    sequences = []
    for turn in range(100):  # the template drops an answer's reasoning from later turns, so each turn forks
        history += tokens(6, f"question {turn}")
        sequences.append(history + tokens(8, f"reasoning and answer {turn}"))
        history += tokens(4, f"answer {turn}")

    chat, length = saved_bytes(model, kernel, [example(*sequences)])
    sequence, _ = saved_bytes(model, kernel, [example(tokens(length + 1, seed=0))])

    assert length < 2000
    assert chat <= 1.05 * sequence
