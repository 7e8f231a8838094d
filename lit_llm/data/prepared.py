"""All of a run's data, tokenised and split, with its row counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from lit_llm import terminal
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.dataset import Part, Split
from lit_llm.data.formats.open_assistant import NOT_BEST, PROMPT_ROW
from lit_llm.data.holdout import Holdouts, overlaps
from lit_llm.data.notes import LEGACY_ADVICE, corrections_among, warnings_among
from lit_llm.data.placeholder import NO_FEATURES
from lit_llm.data.preprocess import EXCLUDED, NOT_SAMPLED, TOO_CLOSE, RowKind, tokenised
from lit_llm.data.reading import open_source
from lit_llm.data.reading.split_names import SPLITS
from lit_llm.data.source import Source, tag_of
from lit_llm.data.store import Corpus
from lit_llm.data.tokenize import Encoder
from lit_llm.errors import require
from lit_llm.terminal import counted


@dataclass(frozen=True)
class RowCounts:
    """What became of the rows. Each one read is kept, or dropped for one reason."""

    kept: int
    dropped: dict[str, int]
    truncated: int

    @classmethod
    def of(cls, corpora: Sequence[Corpus]) -> Self:
        return cls(
            kept=sum(corpus.totals.kept_rows for corpus in corpora),
            dropped=dict(sum((Counter(corpus.totals.dropped) for corpus in corpora), Counter())),
            truncated=sum(corpus.totals.truncated for corpus in corpora),
        )

    @property
    def read(self) -> int:
        return self.kept + sum(self.dropped.values())

    def __str__(self) -> str:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.dropped.items())
        truncated = f" ({self.truncated:,} truncated)" if self.truncated else ""
        dropped = f", {self.read - self.kept:,} dropped ({reasons})" if self.dropped else ""
        return f"{counted(self.read, 'row')} read, {self.kept:,} kept{truncated}{dropped}"


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    corpora: list[Corpus]
    splits: dict[str, Split]
    kind: RowKind

    @property
    def has_labels(self) -> bool:
        return self.kind == "feedback"

    @property
    def row_counts(self) -> RowCounts:
        return RowCounts.of(self.corpora)

    @property
    def template(self) -> ChatTemplate | None:
        """The chat template, if any row went through it."""
        return self.encoder.template if any(corpus.summary.uses_template for corpus in self.corpora) else None

    @property
    def feature_width(self) -> int | None:
        return self.encoder.placeholder.features.width if self.encoder.placeholder else None

    def corrections(self, split: str = "train") -> Counter[str]:
        """The corrections since the first release that were made to a split's sources, with their numbers of rows."""
        return sum((corrections_among(part.corpus.summary.notes) for part in self.splits[split].parts), Counter())

    def first_features(self) -> str | None:
        """Names the first row that has features, and their id."""
        statuses = (corpus.status(entry) for corpus in self.corpora for entry in corpus.kept)
        first = next((status for status in statuses if status.feature_id), None)
        return f'{first.where}: the features of "{first.feature_id}"' if first else None

    def largest(self, total: Literal["longest", "largest_id"]) -> int:
        largest = max(getattr(corpus.totals, total) for corpus in self.corpora)
        if total == "longest" and self.has_labels:  # a prompt may be followed by another row's answer
            return min(2 * largest, self.encoder.max_length)
        return largest

    def report(self) -> None:
        """Say how each source was read, and all that may surprise the user."""
        for corpus in self.corpora:
            counts = RowCounts.of([corpus])
            for guess in corpus.summary.guesses:
                terminal.note(guess)
            for warning in corpus.summary.warnings:
                terminal.warn(warning)
            is_unexpected = counts.truncated or counts.dropped.keys() - {
                EXCLUDED,
                TOO_CLOSE,
                NOT_SAMPLED,
                PROMPT_ROW,
                NOT_BEST,
            }
            report = terminal.warn if is_unexpected else terminal.note
            report(f"{corpus.name}: format {corpus.summary.format}; {counts}")
            for warning in warnings_among(corpus.summary.notes):
                terminal.warn(f"{corpus.name}, {warning}")
        for name in SPLITS[1:]:
            for warning in overlaps(name, self.splits[name], self.splits["train"], answers_may_differ=self.has_labels):
                terminal.warn(warning)

    def require_rows(self) -> None:
        if self.encoder.placeholder:
            self._require_features(self.encoder.placeholder.features.name)
        for corpus in self.corpora:
            advice = "`lit-llm preview --dropped` shows them"
            if corrections_among(corpus.summary.notes):
                advice += f" ({LEGACY_ADVICE})"
            require(len(corpus.kept), f"{corpus.name} has nothing to score: {RowCounts.of([corpus])}; {advice}")

    def _require_features(self, name: str) -> None:
        missing: dict[str | None, str] = {}
        for corpus in self.corpora:
            for status in corpus.dropped_or_truncated() if NO_FEATURES in corpus.totals.dropped else ():
                if status.dropped == NO_FEATURES:
                    missing.setdefault(status.feature_id, status.where)
        listed = "".join(f"\n  {id_} ({where})" for id_, where in missing.items())
        advice = "to drop and count their rows, give the source skip_bad_rows: true"
        require(not missing, f"{name} has no features for {counted(len(missing), 'id')}; {advice}:{listed}")
        is_used = self.first_features() or not self.row_counts.kept
        require(is_used, f"no row has an id for {name}; name its column with data.feature_column")

    def write_dropped_rows(self, path: Path) -> None:
        """List every dropped or truncated row in a JSON Lines file."""
        with path.open("wb") as file:
            for corpus in self.corpora:
                corpus.write_dropped(file)


def prepare(
    sources: dict[str, list[Source]],
    holdouts: Holdouts,
    encoder: Encoder,
    kind: RowKind,
    seed: int,
    cache_dir: str | None,
) -> Prepared:
    """Tokenise the `sources` of each split, and move the validation and test `holdouts` out of training."""
    # Open all first, so that a missing file is reported before any long work.
    opened = [(use, source, open_source(source, cache_dir=cache_dir)) for use in SPLITS for source in sources[use]]
    parts: dict[str, list[Part]] = {use: [] for use in SPLITS}
    for use, source, tables in opened:
        if use != "train":
            own = tables.get(use) or (tables.get("train") if len(tables) == 1 else None)
            require(own, f"{source['path']} has no {use} split; name the one to use with `split`")
            tables = {use: own} if own else {}
        for split, table in tables.items():
            name = _unique_name(source.get("name", table.name), [part.name for part in parts[split]])
            selection = _selection(source, seed, sampled=split == use)
            label = f"{name} ({split})" if len(tables) > 1 and split not in name else name
            hashes = holdouts.by == "hash" and split == "train"
            corpus = tokenised(label, table, selection, encoder, kind, hashes)
            parts[split].append(Part(name, corpus, corpus.kept, source.get("weight", 1.0)))

    corpora = [part.corpus for use in SPLITS for part in parts[use]]
    if any(len(part.entries) for part in parts["train"]):
        parts["train"], (validation, test) = holdouts.divide(parts["train"], seed)
        parts["validation"] += validation
        parts["test"] += test
    features = encoder.placeholder.features if encoder.placeholder else None
    return Prepared(encoder, corpora, {use: Split(parts[use], features) for use in SPLITS}, kind)


def _selection(source: Source, seed: int, sampled: bool) -> Source:
    """`source` with a seed for its `sample`, or without `sample` for a training source's other splits."""
    selection = source.copy()
    if sampled and "sample" in source:
        selection.setdefault("seed", seed)
    else:
        selection.pop("sample", None)
        selection.pop("seed", None)
    return selection


def _unique_name(name: str, taken: list[str]) -> str:
    """`name`, with a number if that is needed to give its metrics a tag of their own."""
    names = (name, *(f"{name} #{number}" for number in range(2, len(taken) + 2)))
    return next(one for one in names if tag_of(one) not in map(tag_of, taken))
