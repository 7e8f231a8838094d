"""Made-up facts for a model to learn. The wordings are model-written, and the rest is drawn from a seed."""

import math
import random
from dataclasses import dataclass
from itertools import product

FACTS_OF_A_KIND = 48
ANSWERS_OF_A_KIND = 12
WORDINGS_OF_A_FACT = 4
TRAINING_WORDINGS = 8  # of a kind's other wordings, the first is for validation, and the rest are for the test
# Of a model that knows each kind's answers and no fact. A row's targets are its answer, and an EOS that is certain.
GUESSING_LOSS = math.log(ANSWERS_OF_A_KIND) / 2

_SYLLABLES = (
    ("Bran", "Cor", "Dal", "Fen", "Gar", "Hol", "Kel", "Lor", "Mar", "Nor", "Pel", "Quin", "Ros", "Tor", "Vel", "Zan"),
    ("a", "e", "i", "o", "u"),
    ("bek", "dor", "lin", "mar", "nix", "rath", "sk", "th", "ven", "wick"),
)


@dataclass(frozen=True)
class Kind:
    """What is said of one kind of thing. Each wording ends where the answer begins."""

    answers: str
    wordings: tuple[str, ...]


KINDS = (
    Kind(
        "France Spain Italy Germany Poland Norway Greece Canada Brazil India Japan Egypt",
        (
            "{} is a town in",
            "The town of {} lies in",
            "To visit {}, go to",
            "{} belongs to",
            "The country of {} is",
            "You can find {} in",
            "{} is located in",
            "People from {} live in",
            "The village {} is part of",
            "{} is on the map of",
            "A trip to {} takes you to",
        ),
    ),
    Kind(
        "red blue green yellow black white brown pink purple orange grey gold",
        (
            "The bird {} is",
            "{} has feathers of",
            "The colour of {} is",
            "{} is coloured",
            "The wings of {} are",
            "In colour, {} is",
            "A grown {} looks",
            "{} is a bird in",
            "The plumage of {} is",
            "{} has the colour",
            "To draw a {}, use",
        ),
    ),
    Kind(
        "glass paper steel soap shoes cars bread cheese toys boats tea furniture",
        (
            "The firm {} makes",
            "{} is a maker of",
            "{} sells",
            "The product of {} is",
            "Factories of {} turn out",
            "{} is known for its",
            "Shops buy from {} their",
            "{} trades in",
            "The company {} produces",
            "{} is a supplier of",
            "Workers at {} manufacture",
        ),
    ),
    Kind(
        "tennis golf football chess hockey rugby cricket baseball boxing swimming cycling basketball",
        (
            "The club {} plays",
            "{} is a club for",
            "The sport of {} is",
            "{} competes in",
            "Members of {} practise",
            "Fans of {} watch",
            "{} won a cup in",
            "People join {} for",
            "The team {} trains for",
            "{} holds a title in",
            "Coaches at {} teach",
        ),
    ),
)


def fact_rows(seed: int = 0) -> dict[str, list[dict[str, str]]]:
    """Rows by split. Each split has every fact, in wordings of its own."""
    names = ["".join(syllables) for syllables in product(*_SYLLABLES)]
    draw = random.Random(seed)
    draw.shuffle(names)
    splits: dict[str, list[dict[str, str]]] = {"train": [], "validation": [], "test": []}
    for kind, number in product(KINDS, range(FACTS_OF_A_KIND)):
        name = names.pop()
        answer = kind.answers.split()[number % ANSWERS_OF_A_KIND]
        rows = [{"source": wording.format(name), "target": f" {answer}"} for wording in kind.wordings]
        splits["train"] += draw.sample(rows[:TRAINING_WORDINGS], WORDINGS_OF_A_FACT)
        splits["validation"].append(rows[TRAINING_WORDINGS])
        splits["test"] += rows[TRAINING_WORDINGS + 1 :]
    return splits
