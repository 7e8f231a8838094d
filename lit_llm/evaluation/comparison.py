"""Has the base model and each run take the same exam, and measures the differences."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.batch import CHOSEN, REJECTED
from lit_llm.data.packing import Packer
from lit_llm.data.plan import cuts_by_tokens
from lit_llm.errors import require
from lit_llm.evaluation.held_out import Entrant, Exam, HeldOutRows, RowChoice, require_same_base
from lit_llm.evaluation.measurement import Change, Measurement, change_between
from lit_llm.evaluation.metrics import LOWER_IS_BETTER, OwnMetric, References
from lit_llm.evaluation.questions import PromptText, stop_token_ids, warn_of_long_references
from lit_llm.inference.batching import BatchGenerator, Completion
from lit_llm.inference.predicting import with_progress
from lit_llm.inference.sampling import Decoding
from lit_llm.inference.trained_model import Placement, TrainedModel
from lit_llm.model.self_check import choose_forward
from lit_llm.terminal import counted

BASE = "base"

_HEADLINES = (
    "preference_accuracy",
    "preference_per_token",
    "reward_accuracy",
    "tool_call_fields",
    "json_fields",
)
_OF_SUMMED_LOG_PROBS = ("preference_accuracy", "reward_accuracy")
_SCORED_TOKENS_A_ROW = 128  # times the batch size gives the tokens that are scored at once
_WORDS_OF_A_SHORT_ANSWER = 5
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Burmese, Khmer, kana, Han
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")  # with no spaces, two characters count as a word


@dataclass
class ModelResult:
    """What one model made of the exam.

    Attributes:
        answers: None for a row that has no prompt with a whole answer.
        log_probs: [rows, 2] The sums over the chosen side's target tokens, and over the rejected side's.
        changes: From the base model's metrics.
        untrained: The metrics that its loss does not aim at, and which its verdict leaves out.
    """

    name: str
    location: str
    answers: list[Completion | None]
    log_probs: np.ndarray
    metrics: dict[str, Measurement] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    untrained: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evaluation:
    """The results of the base model, which comes first, and of the runs. `exam` is the first run's."""

    description: str
    exam: Exam
    references: References
    models: list[ModelResult]
    own_names: list[str]

    @property
    def rows(self) -> int:
        return len(self.exam.cases)

    @cached_property
    def headline(self) -> str:
        """The first run's, by which the report sorts the rows into better and worse."""
        return self.headline_of(self.models[1])

    def headline_of(self, run: ModelResult) -> str:
        """The metric that says most about the run on these rows, by which its verdict goes."""
        metrics = self.models[0].metrics
        for name in (*self.own_names, *_HEADLINES):
            if name in metrics and name not in run.untrained and metrics[name].applies.mean() >= 1 / 2:
                return name
        lengths = [len(_WORD.findall(text)) for text in self.references.texts if text is not None]
        if not lengths:
            return "loss"
        return "exact_match" if self.references.labels or median(lengths) <= _WORDS_OF_A_SHORT_ANSWER else "chrf"

    def trend(self, model: ModelResult, row: int) -> int:
        """By the headline metric, 1 if the row got better than it was with the base, -1 if worse, and otherwise 0."""
        before, after = (one.metrics[self.headline].of_row(row) for one in (self.models[0], model))
        if before is None or after is None:
            return 0
        return int(np.sign(before - after if self.headline in LOWER_IS_BETTER else after - before))

    @cached_property
    def prompts(self) -> list[str]:
        """Each row's prompt for people to read, or the text of a row that has no answer to compare with."""
        text_of = PromptText(self.exam.template)
        return [
            text_of(case.question.prompt if case.question else case.example.sequences[0].ids.tolist())
            for case in self.exam.cases
        ]

    def as_object(self) -> dict[str, Any]:
        models = []
        for model in self.models:
            entry = {"name": model.name, "metrics": {name: one.value for name, one in model.metrics.items()}}
            differences = {name: change._asdict() for name, change in model.changes.items()}
            models.append(entry | {"differences": differences} if differences else entry)
        return {"rows": self.rows, "models": models}


def evaluate_runs(
    names: Sequence[str],
    choice: RowChoice,
    own: dict[str, OwnMetric],
    placement: Placement,
    decoding: Decoding,
    trust_remote_code: bool = False,
) -> Evaluation:
    """`names` are run folders. The models are loaded one at a time, after all that can be refused has been."""
    trained = [TrainedModel.named(name, trust_remote_code) for name in names]
    entrants = []
    for name, model in zip(names, trained, strict=True):
        assert model.run is not None
        entrants.append(Entrant(name, model.run, model.run.base(trust_remote_code)))
    require_same_base(entrants)
    rows = HeldOutRows(entrants, choice)
    exams = rows.exams()
    _warn_of_one_label(exams[0])
    references = _common_references(names, exams)
    require(references.applicable or not own, "--metric needs rows with a prompt and an answer, and these are text")
    questions = [case.question for case in exams[0].cases if case.question]
    warn_of_long_references(questions, decoding.max_new_tokens, "--max_new_tokens")

    base = entrants[0].base
    take = partial(_take_exam, decoding=decoding)
    models = [take(BASE, base.name, partial(placement.load, base, entrants[0].run.seed), exams[0])]
    for name, model, exam in zip(names, trained, exams, strict=True):
        models.append(take(name, model.location, partial(model.load, placement), exam))
    for result, entrant in zip(models[1:], entrants, strict=True):
        if exams[0].has_pairs and entrant.run.compares_per_token:
            result.untrained = _OF_SUMMED_LOG_PROBS
    per_token = any(result.untrained for result in models)
    for result, exam in zip(models, [exams[0], *exams], strict=True):
        result.metrics = _log_prob_metrics(result.log_probs, models[0].log_probs, exam, per_token)
        result.metrics |= {name: references.measure(name, result.answers) for name in references.applicable}
        result.metrics |= {name: references.measure_own(name, own[name], result.answers) for name in own}
    for result in models[1:]:
        result.changes = {name: change_between(models[0].metrics[name], one) for name, one in result.metrics.items()}
    return Evaluation(rows.description, exams[0], references, models, list(own))


def _warn_of_one_label(exam: Exam) -> None:
    sides = {case.example.side for case in exam.cases}
    if exam.has_labels and len(sides) == 1:
        label, change = ("good", "likelier") if CHOSEN in sides else ("bad", "less likely")
        terminal.warn(f"every row is labelled {label}, so a model that makes all answers {change} will look better")


def _common_references(names: Sequence[str], exams: list[Exam]) -> References:
    """The first run's. A row counts for the answers' metrics only if every run has its whole answer."""
    questions = [[case.question for case in exam.cases] for exam in exams]
    texts = [[one.reference for one in row if one] if all(row) else None for row in zip(*questions, strict=True)]
    answered = [row for row in texts if row]
    for number, name in enumerate(names):
        agreeing = sum(row[number] == row[0] for row in answered)
        problem = f"{name} was taught other answers to these rows than {names[0]}"
        require(2 * agreeing >= len(answered), f"the runs cannot be compared: {problem}; evaluate each alone")
    good_rows = sum(case.example.side == CHOSEN for case in exams[0].cases)
    if 0 < len(answered) < good_rows:
        lacking = counted(good_rows - len(answered), "row")
        terminal.note(f"Only the loss counts {lacking} with no prompt, or with an answer that max_length cuts")
    for exam in exams:
        for row, case in enumerate(exam.cases):
            case.question = case.question if texts[row] else None
    return References([row[0] if row else None for row in texts])


def _take_exam(
    name: str, location: str, load: Callable[[], PreTrainedModel], exam: Exam, decoding: Decoding
) -> ModelResult:
    model = load()
    log_probs = _log_probs(model, exam, decoding.batch_size * _SCORED_TOKENS_A_ROW, f"Scoring with {name}")
    advice = "if its training went well, try --dtype float32"
    require(np.isfinite(log_probs).all(), f"the loss of {name} is not finite; {advice}")
    prompts = {row: case.question.prompt for row, case in enumerate(exam.cases) if case.question}
    template = exam.template
    generator = BatchGenerator(model, template.tokenizer, list(prompts.values()), stop_token_ids(template), decoding)
    decoding.seed_sampling()
    rows = list(prompts)
    answers = {rows[place]: answer for place, answer in with_progress(generator, f"Answering with {name}")}
    return ModelResult(name, location, [answers.get(row) for row in range(len(exam.cases))], log_probs)


@torch.no_grad()
def _log_probs(model: PreTrainedModel, exam: Exam, batch_tokens: int, title: str) -> np.ndarray:
    """As in training: on prefix trees, where the self-check finds that exact."""
    examples = [case.example for case in exam.cases]
    lengths = np.array([sum(len(one.ids) for one in example.sequences) for example in examples])
    forward = choose_forward(model, int(lengths.max()), with_dropout=False)
    packer = Packer(share=forward.supports_trees, trim=forward.supports_trees)
    sums = []
    with forward.patched(), terminal.progress() as bar:
        task = bar.add_task(terminal.visible(title), total=len(examples))
        for start, end in pairwise(cuts_by_tokens(lengths, batch_tokens)):
            batch = packer.pack(examples[start:end]).map(lambda tensor: tensor.to(model.device))
            sums.append(batch.by_side(forward.score(batch).log_probs))
            bar.update(task, completed=end, refresh=True)
    return torch.cat(sums).double().cpu().numpy()


def _log_prob_metrics(
    log_probs: np.ndarray, of_base: np.ndarray, exam: Exam, per_token: bool
) -> dict[str, Measurement]:
    """With `per_token`, pairs are also compared by their mean log-probs."""
    tokens = np.zeros_like(log_probs)
    for row, case in enumerate(exam.cases):
        for sequence in case.example.sequences:
            tokens[row, sequence.side] += sequence.loss_mask.sum()
    metrics = {}
    if tokens[:, CHOSEN].any():
        metrics["loss"] = Measurement(np.stack([-log_probs[:, CHOSEN], tokens[:, CHOSEN]], axis=1))
    if exam.has_labels:
        sides = np.array([case.example.side for case in exam.cases])
        metrics |= _feedback_metrics((log_probs - of_base).sum(1), sides)
    if exam.has_pairs:
        margins = log_probs[:, CHOSEN] - log_probs[:, REJECTED]
        base_margins = of_base[:, CHOSEN] - of_base[:, REJECTED]
        metrics["preference_accuracy"] = Measurement.mean((margins > 0).tolist())
        # A tie counts half, so the base itself stands at chance.
        metrics["reward_accuracy"] = Measurement.mean(np.heaviside(margins - base_margins, 0.5).tolist())
    if per_token:
        means = log_probs / tokens
        metrics["preference_per_token"] = Measurement.mean((means[:, CHOSEN] > means[:, REJECTED]).tolist())
    return metrics


def _feedback_metrics(log_ratios: np.ndarray, sides: np.ndarray) -> dict[str, Measurement]:
    """Both labels count alike, so a model gains nothing by making every answer likelier."""
    gains = np.where(sides == CHOSEN, log_ratios, -log_ratios)
    weights = 1 / np.bincount(sides)[sides]
    values = {"reward_accuracy": np.heaviside(gains, 0.5), "log_prob_gain": gains}
    return {name: Measurement(np.stack([weights * value, weights], axis=1)) for name, value in values.items()}
