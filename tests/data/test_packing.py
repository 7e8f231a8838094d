import pytest

from lit_llm.data.packing import LEAST_SHARED, Packer
from tests.data.preparing import example, tangled_examples

SEEDS = range(100)


def contexts(batch):
    """For each token of the row, all the ids that it attends to, itself included."""
    ids = batch.input_ids.tolist()
    through = []
    found = []
    for start, end, parent in batch.segments:
        before = through[parent] if parent >= 0 else []
        found += [before + ids[start : place + 1] for place in range(start, end)]
        through.append(before + ids[start:end])
    return found


@pytest.mark.parametrize("trim", [True, False])
@pytest.mark.parametrize("share", [True, False])
def test_each_target_is_predicted_once_from_the_tokens_before_it_in_its_own_sequence(share, trim):
    for seed in SEEDS:
        examples = tangled_examples(seed)
        expected = [
            (owner, one.side, one.ids[:place].tolist(), one.ids[place])
            for owner, each in enumerate(examples)
            for one in each.sequences
            for place in one.loss_mask.nonzero()[0]
        ]

        batch = Packer(share, trim).pack(examples)

        seen = contexts(batch)
        before = [seen[place] for place in batch.logit_indices.tolist()]
        found = zip(batch.example_ids.tolist(), batch.sides.tolist(), before, batch.targets.tolist(), strict=True)
        assert list(found) == expected, seed
        assert batch.positions.tolist() == [len(context) - 1 for context in seen], seed


def test_segments_fill_the_row_depth_first():
    for seed in SEEDS:
        batch = Packer().pack(tangled_examples(seed))
        path = [-1]
        reached = 0
        for number, (start, end, parent) in enumerate(batch.segments):
            assert reached == start < end and parent in path, seed
            path = [*path[: path.index(parent) + 1], number]
            reached = end
        assert reached == len(batch.input_ids)


def test_with_neither_sharing_nor_trimming_each_segment_is_one_whole_sequence():
    examples = tangled_examples(0)

    batch = Packer(share=False, trim=False).pack(examples)

    rows = [batch.input_ids[start:end].tolist() for start, end, _ in batch.segments]
    assert sorted(rows) == sorted(one.ids.tolist() for each in examples for one in each.sequences)
    assert {segment.parent for segment in batch.segments} == {-1}


def test_a_system_prompt_and_a_pairs_prompt_are_each_computed_once():
    system = [1] * 30
    prompt = [2] * 20
    pair = example(system + prompt + [3] * 5, system + prompt + [4] * 6, index=7)

    batch = Packer(trim=False).pack([pair, example([9] * 4, index=2), example(system + [5] * 7, index=5)])

    assert batch.input_ids.bincount().tolist() == [0, 30, 20, 5, 6, 7, 0, 0, 0, 4]
    assert batch.indices.tolist() == [7, 2, 5]


@pytest.mark.parametrize(("common", "copies"), [(LEAST_SHARED - 1, 2), (LEAST_SHARED, 1)])
def test_a_common_start_below_the_floor_is_not_shared(common, copies):
    batch = Packer().pack([example([1] * common + [2, 2]), example([1] * common + [3, 3])])

    assert (batch.input_ids == 1).sum() == copies * common


def test_tokens_that_predict_no_target_are_left_out():
    chat = example([1, 2, 3, 4, 5, 6])
    chat.sequences[0].loss_mask[:] = [0, 0, 1, 1, 0, 0]

    assert Packer().pack([chat]).input_ids.tolist() == [1, 2, 3]


@pytest.mark.exhaustive
def test_a_tree_may_be_deeper_than_pythons_stack():
    turns = [example([1] * (LEAST_SHARED * depth) + [2, 2]) for depth in range(1, 1101)]
    for turn in turns:
        turn.sequences[0].loss_mask[:-1] = False

    assert len(Packer().pack(turns).input_ids) == 1100 * (LEAST_SHARED + 1)
