"""The rows on which runs are compared. Each run gets them with its own system prompt, columns and template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np

from lit_llm import terminal
from lit_llm.batch import Example
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.dataset import Part
from lit_llm.data.loader import evaluation_sample
from lit_llm.data.module import PostTrainingData
from lit_llm.data.prepared import Prepared
from lit_llm.data.source import listed
from lit_llm.data.store import RowStatus
from lit_llm.errors import UserError, require
from lit_llm.evaluation.questions import Question, question_in
from lit_llm.inference.saved_run import COLUMN_SETTINGS, SOURCE_SETTINGS, SavedRun
from lit_llm.model.config import max_positions
from lit_llm.model.loading import ModelSource
from lit_llm.terminal import counted

_PROMPT_SETTINGS = ("system_prompt", "chat_template", "chat_template_kwargs", "template_date", "max_length")
_WITHOUT_HOLDOUT = {"holdout": 0, "test_holdout": 0, "holdout_by": "seed"}
_ANSWERS_ONLY = {"score": "assistant", "score_source": False}


class Entrant(NamedTuple):
    """A run, with the name that the user gave it, and the model that it started from."""

    name: str
    run: SavedRun
    base: ModelSource


class Place(NamedTuple):
    """Finds an example again after its file has been tokenised in another way."""

    corpus: int
    row: int
    ordinal: int  # among the row's examples


@dataclass
class Case:
    """A held-out example as one model gets it."""

    status: RowStatus
    example: Example
    question: Question | None


@dataclass(frozen=True)
class Exam:
    """The held-out examples as one model gets them."""

    cases: list[Case]
    template: ChatTemplate
    has_pairs: bool
    has_labels: bool = False


@dataclass(frozen=True)
class RowChoice:
    """Which rows to evaluate on.

    Attributes:
        file: Rows to take in place of the first run's held-out ones.
        split: That file's split, or else the run's `validation` or `test`.
        limit: The size of a sample.
        changes: Data settings that replace those of every run.
    """

    file: str | None = None
    split: str | None = None
    limit: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)


class HeldOutRows:
    """Chosen by the first of `entrants`. `description` says where they come from."""

    def __init__(self, entrants: Sequence[Entrant], choice: RowChoice) -> None:
        self.entrants = entrants
        self.choice = choice
        self.first = entrants[0]
        self._prepared: dict[tuple[str, int, str], PostTrainingData] = {}
        for name, run, _ in entrants:
            require(not run.data_arguments.get("features"), f"{name} takes features, so only `validate` can score it")
        data = self._rows_of_file(choice.file) if choice.file else self._rows_of_run()
        self._arguments = data.init_args
        split = "validation" if choice.file else self._held_out_split(data)
        self.description = f"of {choice.file}" if choice.file else f"that {self.first.name} held out for {split}"
        self._places = [
            place for part in data.prepared.splits[split].parts for place in _places_of(part, data.prepared)
        ]

    def exams(self) -> list[Exam]:
        """One for each entrant, of the rows that all of them can take."""
        drawn = evaluation_sample(len(self._places), self.choice.limit, self.first.run.seed)
        wanted = [self._places[number] for number in drawn]
        self._require_unseen(wanted)
        # Where prompts are targets too, the loss mask does not tell them from the answers.
        scores_prompts = self._arguments.get("score") == "all" or self._arguments.get("score_source")
        changes = self.choice.changes | (_ANSWERS_ONLY if scores_prompts else {})
        views = [self._as_seen_by(entrant, changes) for entrant in self.entrants]
        entries = [_entries_at(view.prepared, wanted) for view in views]
        places = [place for place in wanted if all(place in found for found in entries)]
        require(places, "the runs cannot be compared, since each row is dropped for one of them; evaluate each alone")
        if len(places) < len(wanted):
            terminal.warn(
                f"{counted(len(wanted) - len(places), 'row')} left out, as one of the runs' settings drop them"
            )
        return [
            _exam(view, {place: found[place] for place in places}) for view, found in zip(views, entries, strict=True)
        ]

    def _rows_of_run(self) -> PostTrainingData:
        try:
            return self._prepare(self.first, self.first.run.data_arguments)
        except UserError as error:
            remedy = "run this where it was trained, or give other rows with --data FILE"
            raise UserError(f"the data of {self.first.name} cannot be read; {remedy}. {error}") from error

    def _rows_of_file(self, file: str) -> PostTrainingData:
        rows = {"path": file, "split": self.choice.split}
        arguments = self.first.run.data_arguments | _WITHOUT_HOLDOUT | {"sources": None, "test_sources": None}
        readings = [*self.first.run.column_settings, {}]
        data = self._first_that_fits(self.first, [arguments | {"val_sources": [rows | one]} for one in readings])
        data.prepared.require_rows()
        return data

    def _held_out_split(self, data: PostTrainingData) -> str:
        name, run, _ = self.first
        split = self.choice.split or ("validation" if data.prepared.splits["validation"] else "test")
        require(split in ("validation", "test"), f"--split is validation or test, not {split}")
        kind = self.choice.split or "held-out"
        remedy = "give rows that it has not seen with --data FILE, or train with data.holdout"
        require(data.prepared.splits[split], f"{name} has no {kind} rows; {remedy}")
        saved = run.checkpoint.data_state if run.checkpoint else None
        is_read_anew = saved and not saved.validation_digest and data.prepared.corrections()  # since 0.1.0 trained it
        if saved and saved.digest != data.prepared.splits["train"].fingerprint and not is_read_anew:
            is_drawn = any(data.holdouts.amounts.values()) and data.holdouts.by == "seed"
            problem = f"the data of {name} has changed since it was trained"
            remedy = "restore it, or give rows that it has not seen with --data FILE"
            require(not is_drawn, f"{problem}, so it is not known which rows were held out; {remedy}")
            terminal.warn(problem)
        return split

    def _as_seen_by(self, entrant: Entrant, changes: dict[str, Any]) -> PostTrainingData:
        """The first run's rows, under this run's settings. It takes the first run's columns if its own do not fit."""
        own = entrant.run.data_arguments
        arguments = self._arguments | {name: own.get(name) for name in _PROMPT_SETTINGS} | changes
        usual = self.first.run
        has_same_files = [one["path"] for one in entrant.run.sources] == [one["path"] for one in usual.sources]
        others = [one for one in entrant.run.column_settings if one not in usual.column_settings]
        readings = [_with_columns(arguments, one) for one in others if one or has_same_files]
        return self._first_that_fits(entrant, [*readings, arguments])

    def _require_unseen(self, places: list[Place]) -> None:
        """A run that was trained on the first run's held-out rows would look better than it is."""
        repeated_for_first: set[Place] = set()
        for entrant in self.entrants:
            try:
                trained = self._prepare(entrant, entrant.run.data_arguments).prepared.splits["train"]
            except UserError as error:
                terminal.note(f"It is not known whether {entrant.name} was trained on these rows: {error}")
                continue
            prepared = self._as_seen_by(entrant, {}).prepared
            digests = [corpus.column("digest") for corpus in prepared.corpora]
            entries = _entries_at(prepared, places)
            is_seen = np.isin(
                [digests[place.corpus][entry] for place, entry in entries.items()], trained.column("digest")
            )
            seen = {place for place, flag in zip(entries, is_seen, strict=True) if flag}
            problem = (
                f"{entrant.name} was trained on {len(seen):,} of the {counted(len(places), 'row')} {self.description}"
            )
            if self.choice.file and seen:
                terminal.warn(f"{problem}, which flatters it")
            elif entrant is self.first:
                repeated_for_first = seen
            else:
                remedy = "give rows that no run has seen with --data FILE, or train all with the same holdout and seed"
                require(seen <= repeated_for_first, f"the runs cannot be compared: {problem}; {remedy}")

    def _first_that_fits(self, entrant: Entrant, choices: list[dict[str, Any]]) -> PostTrainingData:
        problems = []
        for arguments in choices:
            try:
                return self._prepare(entrant, arguments)
            except UserError as error:
                problems.append(error)
        raise problems[0]

    def _prepare(self, entrant: Entrant, arguments: dict[str, Any]) -> PostTrainingData:
        """With the seed and the data class of the run whose sources the `arguments` name."""
        owner = entrant.run if arguments is entrant.run.data_arguments else self.first.run
        given = sorted((name, value) for name, value in arguments.items() if value not in (None, ""))
        key = repr(given), owner.seed, entrant.name
        if key not in self._prepared:
            L.seed_everything(owner.seed, verbose=False)
            data = owner.data_class(**arguments)
            data.prepare(entrant.base.tokenizer, max_positions(entrant.base.config))
            self._prepared[key] = data
        return self._prepared[key]


def require_same_base(entrants: Sequence[Entrant]) -> None:
    """A run that starts from another run's model has that run's base."""
    first, *others = entrants
    for other in others:
        bases = _first_base(first.run), _first_base(other.run)
        problem = f"{first.name} starts from {bases[0]}, and {other.name} from {bases[1]}"
        remedy = "evaluate each alone, on the same --data"
        require(bases[0] == bases[1], f"the runs cannot be compared with one base: {problem}; {remedy}")


def _first_base(run: SavedRun) -> str:
    name = run.base(trust_remote_code=False).name
    earlier = SavedRun.at(Path(name))
    if earlier and earlier.folder.path.resolve() != run.folder.path.resolve():
        return _first_base(earlier)
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _with_columns(arguments: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    changed = dict(arguments)
    for name in SOURCE_SETTINGS:
        sources = listed(arguments.get(name), name)
        changed[name] = [
            {key: value for key, value in one.items() if key not in COLUMN_SETTINGS} | settings for one in sources
        ]
    return changed


def _places_of(part: Part, prepared: Prepared) -> list[Place]:
    corpus = prepared.corpora.index(part.corpus)
    rows = part.column("row")
    ordinals = part.entries - part.corpus.column("row").searchsorted(rows)
    return [Place(corpus, row, ordinal) for row, ordinal in zip(rows.tolist(), ordinals.tolist(), strict=True)]


def _entries_at(prepared: Prepared, places: list[Place]) -> dict[Place, int]:
    """Of the `places` that hold an example."""
    rows = [corpus.column("row") for corpus in prepared.corpora]
    lengths = [corpus.column("length") for corpus in prepared.corpora]
    entries = {}
    for place in places:
        own_rows = rows[place.corpus]
        entry = int(own_rows.searchsorted(place.row)) + place.ordinal
        if entry < len(own_rows) and own_rows[entry] == place.row and lengths[place.corpus][entry]:
            entries[place] = entry
    return entries


def _exam(data: PostTrainingData, entries: dict[Place, int]) -> Exam:
    template = data.prepared.encoder.template
    cases = []
    for place, entry in entries.items():
        corpus = data.prepared.corpora[place.corpus]
        status = corpus.status(entry)
        example = Example(corpus.sequences(entry))
        cases.append(Case(status, example, question_in(example, status.truncated, template)))
    return Exam(cases, template, data.pairs, data.prepared.has_labels)
