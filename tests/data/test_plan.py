from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from lit_llm.data.plan import Plan

LENGTHS = np.random.RandomState(0).randint(2, 120, 50)
either_way = pytest.mark.parametrize("tokens", [None, 300], ids=["by examples", "by tokens"])


def plan(tokens=None, mix=((50, 1),), lengths=LENGTHS, size=8, shuffle=True, seed=0, limit=None):
    return Plan(lengths, mix, size, tokens, shuffle, seed, limit)


def steps(plan, epoch=0):
    return [step.tolist() for step in plan.epoch(epoch)]


def order(plan, *epochs):
    return [index for epoch in epochs for step in steps(plan, epoch) for index in step]


def random_plans(weights):
    for seed in range(100):
        draw = np.random.RandomState(seed)
        mix = [(draw.randint(1, 30), draw.choice(weights)) for _ in range(draw.randint(1, 4))]
        lengths = draw.randint(2, draw.choice([5, 200]), sum(size for size, _ in mix))
        yield plan(draw.choice([None, 40, 500]), mix, lengths, draw.randint(1, 20), draw.rand() < 0.7, seed)


def test_each_epoch_holds_every_example_as_often_as_its_weight_says():
    for one in random_plans([1, 1, 2, 3]):
        weights = [weight for size, weight in one.mix for _ in range(size)]
        assert all(Counter(order(one, epoch)) == dict(enumerate(weights)) for epoch in range(3)), one


def test_all_epochs_have_equally_many_steps_and_each_step_keeps_its_budget():
    for one in random_plans([0.1, 0.7, 1, 2.5]):
        for epoch in range(5):
            assert len(steps(one, epoch)) == one.steps_per_epoch, one
            if one.batch_tokens:
                assert all(one.lengths[step].sum() <= one.batch_tokens or len(step) == 1 for step in one.epoch(epoch))


def test_only_the_last_step_is_short():
    assert [len(step) for step in steps(plan())] == [8, 8, 8, 8, 8, 8, 2]


def test_a_step_by_tokens_ends_only_where_the_next_example_does_not_fit():
    assert all(LENGTHS[[*step, following[0]]].sum() > 300 for step, following in pairwise(steps(plan(300))))
    assert steps(plan(10, [(5, 1)], np.array([4, 6, 25, 9, 2]), shuffle=False)) == [[0, 1], [2], [3], [4]]


@either_way
def test_without_shuffling_every_epoch_is_in_file_order(tokens):
    assert order(plan(tokens, [(20, 1), (30, 1)], shuffle=False), 0, 1) == 2 * list(range(50))


@either_way
def test_each_seed_and_epoch_has_an_order_of_its_own(tokens):
    assert len({tuple(order(plan(tokens, seed=seed), epoch)) for seed in range(3) for epoch in range(3)}) == 9


@either_way
def test_a_step_follows_from_its_number_whatever_was_asked_before(tokens):
    mix = [(20, 1.5), (30, 0.4)]
    unbroken = [step for epoch in range(3) for step in steps(plan(tokens, mix), epoch)]
    resumed = plan(tokens, mix)

    assert [resumed.step(number).tolist() for number in reversed(range(len(unbroken)))] == unbroken[::-1]


@either_way
def test_a_limit_keeps_the_first_steps_of_each_epoch(tokens):
    limited = plan(tokens, limit=2)

    assert [limited.step(number).tolist() for number in range(4)] == steps(plan(tokens))[:2] + steps(plan(tokens), 1)[
        :2
    ]


@either_way
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("weight", "epochs"), [(0.5, 2), (0.2, 5), (0.7, 10), (1.5, 2)])
def test_under_a_fractional_weight_the_rows_take_turns(weight, epochs, shuffle, tokens):
    mixed = plan(tokens, [(20, 1), (30, weight)], shuffle=shuffle)

    for epoch in range(epochs):
        counts = np.bincount(order(mixed, epoch), minlength=50)[20:]
        assert counts.sum() == round(30 * weight) and counts.max() - counts.min() == 1
    assert np.bincount(order(mixed, *range(epochs))).tolist() == [epochs] * 20 + [round(epochs * weight)] * 30


def test_the_rows_that_a_fraction_takes_depend_on_the_seed_and_are_neither_short_nor_long_ones():
    lengths = np.arange(2, 1002)
    taken = [sorted(order(plan(None, [(1000, 0.01)], lengths, seed=seed), 0)) for seed in range(30)]

    assert len(set(map(tuple, taken))) > 15
    assert lengths[taken].mean() == pytest.approx(lengths.mean(), rel=0.05)


def test_a_source_of_any_weight_gives_an_example_to_each_epoch():
    assert sum(index >= 20 for index in order(plan(None, [(20, 1), (30, 1e-9)]), 0)) == 1


def test_an_epoch_is_indexed_and_sliced_as_a_list_of_its_steps():
    epoch = Plan(np.ones(10, int), [(10, 1)], 3, None, shuffle=False, seed=0).epoch(0)
    listed = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]

    assert epoch[-1].tolist() == [9]
    for part in (slice(None), slice(1, 3), slice(2, 99), slice(-1, None), slice(4, None), slice(3, 1)):
        assert [step.tolist() for step in epoch[part]] == listed[part]
        assert epoch[part].examples.tolist() == [index for step in listed[part] for index in step]
