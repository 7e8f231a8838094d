"""The results in plain words."""

from typing import Literal, NamedTuple

from lit_llm.evaluation.comparison import Evaluation, ModelResult
from lit_llm.evaluation.measurement import CONFIDENCE, Change
from lit_llm.evaluation.metrics import LOWER_IS_BETTER
from lit_llm.terminal import counted

Outcome = Literal["better", "worse", "same", "unclear"]

FEWEST_ROWS = 10  # with fewer, an interval is itself a rough guess
_NEGLIGIBLE = 0.02

TITLES = {
    "loss": ("loss", "Cross-entropy for each token of the right answers. Lower is better."),
    "exact_match": ("exact match", "Answers that equal the right one."),
    "accuracy": ("accuracy", "Answers with the right label, whatever their case and punctuation."),
    "macro_f1": ("macro F1", "The mean F1 of the labels, in which a rare label counts as much as a common one."),
    "json_valid": ("valid JSON", "Answers that are JSON and nothing else."),
    "json_fields": ("JSON field match", "The share of the right answer's fields that have the right value."),
    "tool_call_valid": ("valid tool calls", "Answers whose tool calls can be parsed."),
    "tool_call_fields": ("tool call match", "The share of the right calls' names and arguments that match."),
    "chrf": ("chrF", "Overlap with the right answer in character n-grams, from 0 to 1."),
    "never_stops": ("answers that never stop", "Answers that were cut at the token limit. Lower is better."),
    "preference_accuracy": ("preference accuracy", "Pairs whose chosen answer is likelier than the rejected one."),
    "preference_per_token": ("preference per token", "Pairs whose chosen answer has the higher mean log-prob."),
    "reward_accuracy": ("reward accuracy", "Rows that moved the way that their labels ask. The base stands at 0.5."),
    "log_prob_gain": ("log-prob gain", "How far the log-probs of good answers rose, and those of bad ones fell."),
}


class Verdict(NamedTuple):
    outcome: Outcome
    finding: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.finding} {self.evidence}"


def title_of(metric: str) -> str:
    return TITLES[metric][0] if metric in TITLES else metric


def outcome_of(metric: str, change: Change) -> Outcome:
    if change.rows < FEWEST_ROWS:
        return "unclear"
    if change.low > 0 or change.high < 0:
        return "better" if (change.high < 0) == (metric in LOWER_IS_BETTER) else "worse"
    is_narrow = max(-change.low, change.high) <= _NEGLIGIBLE
    return "same" if is_narrow else "unclear"


def interval(change: Change) -> str:
    return f"{change.low:+.3f} to {change.high:+.3f}"


def verdict_on(run: ModelResult, evaluation: Evaluation) -> Verdict:
    metric = evaluation.headline_of(run)
    change = run.changes[metric]
    outcome = outcome_of(metric, change)
    finding = {
        "better": f"{run.name} is better than the base model.",
        "worse": f"{run.name} is worse than the base model.",
        "same": f"{run.name} does about as well as the base model.",
        "unclear": f"There are too few rows to tell whether {run.name} is better than the base model.",
    }[outcome]
    before, after = (model.metrics[metric].value for model in (evaluation.models[0], run))
    evidence = [
        f"On {counted(change.rows, 'row')}, {title_of(metric)} went from {before:.3f} to {after:.3f} "
        f"({change.value:+.3f}; {CONFIDENCE:.0%} interval {interval(change)})."
    ]
    if metric == "exact_match" and after == 0:
        finding = f"None of {run.name}'s answers is right. {finding}"
    if change.rows < FEWEST_ROWS:
        evidence.append(f"A verdict needs at least {FEWEST_ROWS} rows, and a hundred give a firmer one.")
    elif outcome == "unclear":
        evidence.append("That interval includes no change at all; more held-out rows would narrow it.")
    changes = {name: one for name, one in run.changes.items() if name not in run.untrained}
    for other in ("better", "worse"):
        titles = [title_of(name) for name, one in changes.items() if outcome_of(name, one) == other]
        if titles and other != outcome:
            evidence.append(f"It is clearly {other} in: {', '.join(titles)}.")
    return Verdict(outcome, finding, " ".join(evidence))
