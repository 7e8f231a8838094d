"""Numbered rows, and ways to tell from their tokens which of them went where."""

import random
import re

import numpy as np

from lit_llm import SFTData
from lit_llm.batch import CHOSEN, REJECTED, Example, Tokens
from tests import tiny
from tests.plain import TOKENIZER


def numbered(numbers, **columns):
    """A row for each number. Each of `columns` is a function of the number."""
    return [
        {"prompt": f"q{number}", "completion": f"a{number}"} | {name: of(number) for name, of in columns.items()}
        for number in numbers
    ]


def written(path, numbers, **columns):
    return tiny.write(path, numbered(numbers, **columns))


def prepare(sources, tokenizer=TOKENIZER, **settings):
    return SFTData(sources, **settings).prepare(tokenizer)


def texts(prepared, split="train", tokenizer=TOKENIZER):
    examples = prepared.splits[split]
    return [tokenizer.decode(one.ids) for index in range(len(examples)) for one in examples[index].sequences]


def numbers(prepared, split="train"):
    return [int(re.search(r"\d+", text)[0]) for text in texts(prepared, split)]


def example(*ids, index=0):
    """An example of these sequences, all of whose tokens but the first are loss_mask."""
    return Example(tuple(Tokens(np.array(one, np.int32), np.arange(len(one)) > 0) for one in ids), index)


def tangled_examples(seed, most=14):
    """Examples of one to three sequences that fork from each other at any depth, or repeat, or end inside another."""
    draw = random.Random(seed)
    known = [[]]
    examples = []
    for index in range(draw.randint(1, most)):
        sequences = []
        for side in [CHOSEN, REJECTED, REJECTED][: draw.choice([1, 1, 2, 3])]:
            start = draw.choice(known)[: draw.randint(0, 50)]
            ids = start + draw.choices([0, 1, 256, 70_000], k=draw.randint(0 if len(start) > 1 else 2, 25))
            loss_mask = np.array([place > 0 and draw.random() < 0.4 for place in range(len(ids))])
            loss_mask[draw.randrange(1, len(ids))] = True
            known.append(ids)
            sequences.append(Tokens(np.array(ids, np.int32), loss_mask, side))
        examples.append(Example(tuple(sequences), index))
    return examples
