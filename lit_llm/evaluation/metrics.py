"""The metrics of generated answers. The reference answers decide which of them apply."""

import math
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from lit_llm.errors import UserError, first_line, require
from lit_llm.evaluation.answer_text import as_label, calls_in, final_answer, json_in, matching_fields
from lit_llm.evaluation.measurement import Measurement
from lit_llm.inference.batching import Completion

OwnMetric = Callable[[str, str], float]  # of a prediction and its reference; higher is better

# With what each needs of the reference answers.
ANSWER_METRICS = {
    "exact_match": "answers",
    "accuracy": "answers that are a few short labels",
    "macro_f1": "answers that are a few short labels",
    "json_valid": "answers in JSON",
    "json_fields": "answers in JSON",
    "tool_call_valid": "answers that call tools",
    "tool_call_fields": "answers that call tools",
    "chrf": "answers",
    "never_stops": "answers",
}
LOWER_IS_BETTER = ("loss", "never_stops")
_OTHER_METRICS = (
    "loss",
    "token_accuracy",
    "preference_accuracy",
    "preference_per_token",
    "reward_accuracy",
    "log_prob_gain",
)

_MOST_LABELS = 30
_LONGEST_LABEL = 60


def own_metrics(paths: Sequence[str]) -> dict[str, OwnMetric]:
    """The user's functions, by their own names. Each path is written as `module.function`."""
    functions: dict[str, OwnMetric] = {}
    for path in paths:
        try:
            function = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"the metric {path} cannot be imported ({error}); is its folder on PYTHONPATH?") from error
        require(callable(function), f"the metric {path} is no function; write it as module.function")
        name = metric_name(path)
        is_taken = name in (*ANSWER_METRICS, *_OTHER_METRICS, *functions)
        require(not is_taken, f"there is a metric {name} already; give the function {path} another name")
        functions[name] = function
    return functions


def metric_name(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]


class References:
    """The right answer of each row, or None for a row that has none."""

    def __init__(self, texts: Sequence[str | None]) -> None:
        self.texts = [None if text is None else final_answer(text) for text in texts]
        self._calls = [calls_in(text or "") for text in self.texts]
        self._json = [
            None if calls else json_in(text or "") for text, calls in zip(self.texts, self._calls, strict=True)
        ]

    @cached_property
    def labels(self) -> dict[str, str]:
        """If the answers are a few labels that recur, the spelling of each by its plain form."""
        texts = [text for text in self.texts if text is not None]
        labels = {as_label(text): text for text in reversed(texts)}
        are_short = all(len(text) <= _LONGEST_LABEL and "\n" not in text for text in texts)
        are_few = 2 <= len(labels) <= min(_MOST_LABELS, len(texts) * 3 / 4)
        is_structured = any(self._calls) or any(self._json)
        return dict(sorted(labels.items())) if are_short and are_few and not is_structured else {}

    @property
    def applicable(self) -> list[str]:
        if all(text is None for text in self.texts):
            return []
        return [
            "exact_match",
            *(("accuracy", "macro_f1") if self.labels else ()),
            *(("json_valid", "json_fields") if any(self._json) else ()),
            *(("tool_call_valid", "tool_call_fields") if any(self._calls) else ()),
            "chrf",
            "never_stops",
        ]

    def measure(self, name: str, answers: Sequence[Completion | None]) -> Measurement:
        """One of the `applicable` metrics. `answers` has one for each row that has a reference."""
        if name == "never_stops":
            return Measurement.mean([None if answer is None else not answer.stopped for answer in answers])
        if name == "macro_f1":
            return self._macro_f1(answers)
        formulas: dict[str, tuple[Callable[[str, Any], float], Sequence]] = {
            "exact_match": (lambda said, right: said == right, self.texts),
            "accuracy": (lambda said, right: as_label(said) == as_label(right), self.texts),
            "json_valid": (lambda said, _: json_in(said) is not None, self._json),
            "json_fields": (lambda said, right: matching_fields(json_in(said), right), self._json),
            "tool_call_valid": (lambda said, _: calls_in(said) is not None, self._calls),
            "tool_call_fields": (lambda said, right: matching_fields(calls_in(said), right), self._calls),
            "chrf": (_chrf, self.texts),
        }
        return _mean(*formulas[name], answers)

    def measure_own(self, name: str, function: OwnMetric, answers: Sequence[Completion | None]) -> Measurement:
        return _mean(partial(_checked, name, function), self.texts, answers)

    def confusion(self, answers: Sequence[Completion | None]) -> list[list[int]]:
        """[right label, predicted label] Counts of rows. The last column is for answers that are no label."""
        counts = Counter(self._label_numbers(answers))
        size = len(self.labels)
        return [[counts[right, said] for said in range(size + 1)] for right in range(size)]

    def _label_numbers(self, answers: Sequence[Completion | None]) -> list[tuple[int, int] | None]:
        """For each row, the right label and the predicted one."""
        numbers = {label: number for number, label in enumerate(self.labels)}
        return [
            (numbers[as_label(right)], numbers.get(as_label(final_answer(answer.text)), len(numbers)))
            if answer and right is not None
            else None
            for answer, right in zip(answers, self.texts, strict=True)
        ]

    def _macro_f1(self, answers: Sequence[Completion | None]) -> Measurement:
        # A label's F1 is twice its hits, over how often it is right plus how often it is predicted.
        terms = np.zeros((len(answers), 2, len(self.labels) + 1))
        for row, numbers in enumerate(self._label_numbers(answers)):
            if numbers:
                right, said = numbers
                terms[row, 0, right] = 2 * (right == said)
                np.add.at(terms[row, 1], [right, said], 1)
        return Measurement(terms[:, :, :-1].reshape(len(answers), -1), _mean_f1)


def _mean_f1(sums: np.ndarray) -> float:
    doubled_hits, occurrences = sums.reshape(2, -1)
    occurs = occurrences > 0
    return (doubled_hits[occurs] / occurrences[occurs]).mean()


def _mean(
    formula: Callable[[str, Any], float], references: Sequence, answers: Sequence[Completion | None]
) -> Measurement:
    return Measurement.mean(
        [
            formula(final_answer(answer.text), right) if answer and right is not None else None
            for answer, right in zip(answers, references, strict=True)
        ]
    )


def _chrf(said: str, right: str) -> float:
    from sacrebleu import sentence_chrf  # which training seldom needs

    return sentence_chrf(said, [right]).score / 100


def _checked(name: str, function: OwnMetric, said: str, right: str) -> float:
    try:
        value = float(function(said, right))
    except Exception as error:
        problem = f"{type(error).__name__}: {first_line(error)}"
        advice = "it must take a prediction and a reference, and return a number"
        raise UserError(f"the metric {name} failed on the answer {said[:80]!r} ({problem}); {advice}") from error
    require(math.isfinite(value), f"the metric {name} gave {value} for the answer {said[:80]!r}; it must be finite")
    return value
