"""The oracle is plain lists."""

from itertools import pairwise

import numpy as np
import pytest

from lit_llm.data.dataset import Split
from lit_llm.data.flat import FlatExamples
from lit_llm.data.loader import Steps
from lit_llm.data.microbatch import Splitter
from lit_llm.data.packing import LEAST_SHARED, Packer
from lit_llm.data.step_costs import StepCosts
from tests.data.preparing import prepare, tangled_examples, written


def saving(first, second):
    common = max(length for length in range(len(first) + 1) if first[:length] == second[:length])
    return max(common - LEAST_SHARED + 1, 0)


@pytest.mark.parametrize("block", [3, 64])
@pytest.mark.parametrize("trim", [False, True])
def test_costs_are_those_of_the_sorted_sequences(trim, block, monkeypatch):
    monkeypatch.setattr("lit_llm.data.step_costs._BLOCK", block)
    packer = Packer(trim=trim)
    for seed in range(50):
        examples = tangled_examples(seed)
        inputs = [sorted(packer.inputs(one).tolist() for one in example.sequences) for example in examples]
        order = sorted(range(len(examples)), key=lambda index: inputs[index][0])

        costs = StepCosts(FlatExamples.of(examples), packer)

        assert costs.order.tolist() == order
        assert costs.alone.tolist() == [
            sum(map(len, own)) - sum(saving(*two) for two in pairwise(own)) for own in inputs
        ]
        assert costs.shared(costs.order).tolist() == [0] + [
            saving(inputs[a][0], inputs[b][0]) for a, b in pairwise(order)
        ]
        assert costs.targets.tolist() == [sum(one.loss_mask.sum() for one in each.sequences) for each in examples]


def test_a_rank_makes_objects_only_of_its_own_examples_and_gets_the_same_step(monkeypatch):
    train = prepare([written("a.jsonl", range(30)), written("b.jsonl", range(100, 130))]).splits["train"]
    indices = np.random.RandomState(0).permutation(60)[:40]
    splitter = Splitter(Packer(), 50, ranks=4)
    expected = splitter.step([train[index] for index in indices], rank=2)
    made = []
    example_at = Split.__getitem__
    monkeypatch.setattr(Split, "__getitem__", lambda split, index: (made.append(index), example_at(split, index))[1])

    step = Steps(train, splitter, rank=2)[indices]

    assert [tensor.tolist() for tensor in step.tensors()] == [tensor.tolist() for tensor in expected.tensors()]
    assert (step.tokens, step.target_tokens) == (expected.tokens, expected.target_tokens)
    assert made == [index for batch in step.micro_batches if not batch.is_dummy for index in batch.indices.tolist()]
    assert len(made) < 15
