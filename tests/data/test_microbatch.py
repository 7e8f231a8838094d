import random

import numpy as np
import pytest

from lit_llm.batch import CHOSEN, Example, Tokens
from lit_llm.data.microbatch import Splitter
from lit_llm.data.packing import Packer
from tests.data.preparing import example, tangled_examples


@pytest.fixture(scope="module")
def cases():
    """Random steps under random settings: the examples, the splitter, and what each rank got."""
    found = []
    for seed in range(200):
        draw, examples = random.Random(seed), tangled_examples(seed)
        packer = Packer(share=draw.random() < 0.8, trim=draw.random() < 0.8)
        splitter = Splitter(packer, draw.randint(1, 250), draw.choice([1, 1, 2, 5]), ranks=draw.randint(1, 4))
        found.append((examples, splitter, [splitter.step(examples, rank) for rank in range(splitter.ranks)]))
    return found


def real(step):
    return [batch for batch in step.micro_batches if not batch.is_dummy]


def tokens(step):
    return sum(len(batch.input_ids) for batch in real(step))


def test_every_example_is_in_one_pass_of_one_rank(cases):
    for examples, _, steps in cases:
        served = [index for step in steps for batch in real(step) for index in batch.indices.tolist()]
        assert sorted(served) == list(range(len(examples)))


def test_only_an_example_by_itself_exceeds_the_budget(cases):
    for _, splitter, steps in cases:
        for batch in (batch for step in steps for batch in step.micro_batches):
            assert len(batch.input_ids) <= splitter.micro_batch_tokens or len(batch.indices) == 1


def test_all_ranks_make_equally_many_passes_and_the_busiest_has_no_filler(cases):
    for _, _, steps in cases:
        assert {len(step.micro_batches) for step in steps} == {max(len(real(step)) for step in steps)}


def test_every_rank_knows_the_totals_of_the_whole_step(cases):
    for examples, _, steps in cases:
        sequences = [one for each in examples for one in each.sequences]
        scored = sum(int((batch.sides == CHOSEN).sum()) for step in steps for batch in real(step))
        expected = len(examples), sum(len(one.ids) for one in sequences), scored
        assert {(step.examples, step.tokens, step.target_tokens) for step in steps} == {expected}


def test_accumulation_is_the_least_number_of_passes_as_far_as_the_examples_allow(cases):
    for _, splitter, steps in cases:
        for step in steps:
            assert len(real(step)) >= min(splitter.least_micro_batches, sum(len(batch.indices) for batch in real(step)))


def test_the_budget_counts_tokens_after_sharing():
    examples = [example([1] * 200 + [number] * 5) for number in range(2, 12)]

    (batch,) = Splitter(Packer(trim=False), 400).step(examples).micro_batches

    assert len(batch.input_ids) == 250


@pytest.mark.parametrize(
    ("start", "overflow", "passes"),
    [(100, 1, [200] * 4), (100, 2, [350, 250]), (100, 9, [400, 200]), (10, 2, [160, 160, 110])],
)
def test_a_micro_batch_overflows_only_for_a_long_start_and_within_its_bound(start, overflow, passes):
    examples = [example([1] * start + [number] * 50) for number in range(2, 10)]

    step = Splitter(Packer(trim=False), 215, budget_overflow=overflow).step(examples)

    assert [len(batch.input_ids) for batch in step.micro_batches] == passes


@pytest.mark.parametrize(("budget", "ranks"), [(160, 1), (1000, 2)])
def test_examples_with_a_common_start_stay_together(budget, ranks):
    examples = [example([number % 4] * 100 + [10 + number] * 5) for number in range(12)]
    splitter = Splitter(Packer(trim=False), budget, ranks=ranks)

    assert sum(tokens(splitter.step(examples, rank)) for rank in range(ranks)) == 4 * 100 + 12 * 5


@pytest.mark.parametrize("system", [0, 300])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_ranks_loads_differ_by_less_than_one_example(ranks, system):
    draw = random.Random(0)
    examples = [example([0] * system + [number] * draw.randint(2, 100)) for number in range(1, 65)]
    splitter = Splitter(Packer(), 100_000, ranks=ranks)

    loads = [tokens(splitter.step(examples, rank)) for rank in range(ranks)]

    assert max(loads) - min(loads) < 100


def test_a_scored_prefix_does_not_multiply_a_micro_batch_s_targets_without_bound():
    rows = [np.array([*range(500), 600 + number, 1], np.int32) for number in range(64)]
    examples = [Example((Tokens(ids, np.arange(len(ids)) > 0),)) for ids in rows]

    batches = Splitter(Packer(), 2048).step(examples).micro_batches

    assert sum(len(batch.targets) for batch in batches) == 64 * 501
    assert [len(batch.indices) for batch in batches] == [32, 32]
