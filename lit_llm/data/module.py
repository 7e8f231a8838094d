"""The LightningDataModules."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import lightning as L
import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_llm.batch import BatchSpec, Step
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.dataset import Split
from lit_llm.data.features import Features
from lit_llm.data.holdout import HoldoutBy, Holdouts
from lit_llm.data.loader import LoaderOptions, StepLoader, Steps, evaluation_steps, rest_of_epoch
from lit_llm.data.loss_mask import Score
from lit_llm.data.microbatch import Splitter
from lit_llm.data.packing import Packer
from lit_llm.data.placeholder import Placeholder
from lit_llm.data.plan import Plan
from lit_llm.data.prepared import Prepared, prepare
from lit_llm.data.preprocess import RowKind
from lit_llm.data.source import Sources, listed
from lit_llm.data.system_prompt import read_system_prompt
from lit_llm.data.tokenize import Encoder, Overflow
from lit_llm.errors import UserError, require
from lit_llm.options import RecordsArguments, as_options
from lit_llm.seeds import run_seed

DEFAULT_BATCH_SIZE = 16
DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class DataState:
    """What fixes the steps of a run, so that a resumed run can tell whether they are still the same.

    A field is None where a checkpoint does not have it.

    Attributes:
        digest: Of the training tokens and their loss masks.
        settings: By name, those that shape the tokens. They explain a digest that differs.
        corrections: By split, those made since the first release, with their numbers of rows.
    """

    template_date: str
    seed: int
    global_batch_size: int | None
    global_batch_tokens: int | None
    shuffle: bool
    source_weights: list[float]
    examples: int
    digest: str
    settings: dict[str, Any]
    steps_per_epoch: int | None
    validation_rows: int | None
    validation_digest: str | None
    corrections: dict[str, dict[str, int]] = field(default_factory=dict)


class PostTrainingData(L.LightningDataModule, RecordsArguments):
    """Rows in, optimizer steps out. The module calls `attach` with its tokenizer, and then sets `batch_spec`."""

    pairs: ClassVar[bool]
    batch_spec: BatchSpec | None = None

    def __init__(
        self,
        sources: Sources | None = None,
        *,
        val_sources: Sources | None = None,
        test_sources: Sources | None = None,
        holdout: float = 0,
        test_holdout: float = 0,
        holdout_by: HoldoutBy = "seed",
        max_val_examples: int | None = None,
        system_prompt: str = "",  # if it could be None, jsonargparse would read "# Role" as that
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        template_date: str | None = None,
        score: Score = "assistant",
        max_length: int | None = None,
        overflow: Overflow = "truncate",
        max_source_length: int | None = None,
        max_target_length: int | None = None,
        score_source: bool = False,
        features: str | Path | None = None,
        feature_column: str | None = None,
        placeholder: str = "<video>",
        global_batch_size: int | None = None,
        global_batch_tokens: int | None = None,
        micro_batch_tokens: int | None = None,
        shuffle: bool = True,
        share_prefixes: bool = True,
        loader: LoaderOptions | None = None,
        cache_dir: str | None = None,
        legacy_rows: bool = False,
    ) -> None:
        """Name the rows, and say how they become steps.

        Args:
            sources: The training rows: a path, a hub name or a `datasets.Dataset`, or a list of these or of sources.
            val_sources: Validation rows.
            test_sources: Test rows.
            holdout: A share or a count of the rows of `sources`, to validate on instead.
            test_holdout: A share or a count of the rows of `sources`, to test on instead.
            holdout_by: With `hash`, a row's split depends on its content alone, so adding rows moves none.
            max_val_examples: Validate on only so many examples, which the seed draws.
            system_prompt: Text or a file, for the rows that have no system message.
            chat_template: A shipped name, a file, Jinja text, or `none`. By default, the tokenizer's own.
            chat_template_kwargs: Variables for the template, such as `enable_thinking`.
            template_date: The day that templates take for today, as in 2026-01-31. By default, the run's first.
            score: The loss mask, or which tokens are targets: every assistant turn, the last one, or the whole text.
            max_length: Most tokens in a sequence. By default 2,048, or the model's limit if that is lower.
            overflow: What to do with a longer row.
            max_source_length: Most tokens in the source of a source and target row.
            max_target_length: Most tokens in its target.
            score_source: Put that source's tokens in the loss mask too.
            features: Rows of numbers by id, such as videos' frames: a .pth or safetensors file, or a folder of .npy.
            feature_column: The column with each row's id. By default vid, video, video_id, feature_id, features or id.
            placeholder: The text in a row whose place its features take.
            global_batch_size: Examples in an optimizer step, over all devices; 16 by default.
            global_batch_tokens: Instead of that, most tokens in a step, counted before sharing.
            micro_batch_tokens: Most tokens in a micro-batch. It changes memory only, and by default suits the device.
            shuffle: If false, steps take the rows in file order.
            share_prefixes: Compute once the tokens that sequences have in common at their start.
            loader: Workers, pinned memory and prefetching.
            cache_dir: Where hub data sets are downloaded to.
            legacy_rows: Make tokens and masks as the first release did, faults and all, so that its runs can resume.
        """
        super().__init__()
        self.sources = {
            "train": listed(sources, "sources"),
            "validation": listed(val_sources, "val_sources"),
            "test": listed(test_sources, "test_sources"),
        }
        require(any(self.sources.values()), "no data was given: set data.sources to a file, folder or hub data set")
        self.holdouts = Holdouts({"holdout": holdout, "test_holdout": test_holdout}, holdout_by)
        for setting, amount in self.holdouts.amounts.items():
            require(not amount or self.sources["train"], f"{setting} takes rows from data.sources, which is not set")
        _require_positive(
            max_val_examples=max_val_examples,
            max_length=max_length,
            max_source_length=max_source_length,
            max_target_length=max_target_length,
            global_batch_size=global_batch_size,
            global_batch_tokens=global_batch_tokens,
            micro_batch_tokens=micro_batch_tokens,
        )
        require(
            not (global_batch_size and global_batch_tokens), "set global_batch_size or global_batch_tokens, not both"
        )
        self.system_prompt = read_system_prompt(system_prompt) if system_prompt else None
        self.chat_template = chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self.date = _day(template_date)
        self._is_date_given = template_date is not None
        self.max_length = max_length
        self.max_val_examples = max_val_examples
        self.encoding: dict[str, Any] = {
            "score": score,
            "overflow": overflow,
            "max_source_length": max_source_length,
            "max_target_length": max_target_length,
            "score_source": score_source,
        }
        for name, value in self.encoding.items():
            is_idle = self.pairs and name != "overflow" and value not in (None, False, "assistant")
            require(not is_idle, f"{name} has no effect on pairs, whose answers are scored and cut by max_length")
        self.features = None if features is None else Features(features)
        is_set = feature_column is not None or placeholder != "<video>"
        require(features is not None or not is_set, "feature_column and placeholder need data.features")
        self.feature_column = feature_column
        self.placeholder = placeholder
        self.global_batch_size = global_batch_size or DEFAULT_BATCH_SIZE
        self.global_batch_tokens = global_batch_tokens
        self.micro_batch_tokens = micro_batch_tokens
        self.shuffle = shuffle
        self.share_prefixes = share_prefixes
        self.loader = as_options(LoaderOptions, loader, "loader")
        self.cache_dir = cache_dir
        self.legacy_rows = legacy_rows
        self._prepared_for: tuple[str, int] | None = None
        self._least_micro_batches = 1
        self._overridden: dict[str, Any] = {}

    @property
    def row_kind(self) -> RowKind:
        return "pairs" if self.pairs else "supervised"

    def prepare(self, tokenizer: PreTrainedTokenizerBase, max_positions: int | None = None) -> Prepared:
        """Read, tokenise and split the rows, and report on them."""
        template = ChatTemplate(tokenizer, self.chat_template, self.chat_template_kwargs, self.date)
        max_length = self.max_length or min(DEFAULT_MAX_LENGTH, max_positions or DEFAULT_MAX_LENGTH)
        placeholder = (
            Placeholder(self.features, self.placeholder, self.feature_column, tokenizer) if self.features else None
        )
        encoder = Encoder(
            template,
            max_length,
            **self.encoding,
            placeholder=placeholder,
            legacy_rows=self.legacy_rows,
            system_prompt=self.system_prompt,
        )
        self.seed = run_seed()
        wanted = encoder.fingerprint(), self.seed
        if self._prepared_for != wanted:
            self.prepared = prepare(self.sources, self.holdouts, encoder, self.row_kind, self.seed, self.cache_dir)
            self.prepared.report()
            self._prepared_for = wanted
        return self.prepared

    def require_rows(self, stage: str) -> None:
        self.prepared.require_rows()
        split, settings = _NEEDS.get(stage, _NEEDS["fit"])
        require(len(self.prepared.splits[split]), f"there are no {split} rows: set {settings}")

    def attach(self, stage: str, tokenizer: PreTrainedTokenizerBase, max_positions: int | None) -> None:
        """Get ready for a stage of the Trainer."""
        self.prepare(tokenizer, max_positions)
        self.require_rows(stage)
        if stage == "fit":
            self.plan = self.make_plan(self._attached_trainer)
            # A loader's item is a whole step already, so accumulation only says how finely to split it.
            self._override(accumulate_grad_batches=1)
            self._least_micro_batches = self._overridden["accumulate_grad_batches"]
            if not len(self.prepared.splits["validation"]):
                # Lightning would warn of an empty loader, and schedule validations that never reach a callback.
                self._override(limit_val_batches=0)

    def teardown(self, stage: str) -> None:
        self._restore()

    def on_exception(self, exception: BaseException) -> None:
        self._restore()  # Lightning calls no teardown then

    def make_plan(self, trainer: L.Trainer | None = None) -> Plan:
        """The run's steps, within the `trainer`'s limit on an epoch."""
        train = self.prepared.splits["train"]
        mix = [(len(part.entries), part.weight) for part in train.parts]
        overfits = trainer is not None and trainer.overfit_batches > 0  # type: ignore[attr-defined]
        shuffle = self.shuffle and not overfits
        plan = Plan(train.lengths, mix, self.global_batch_size, self.global_batch_tokens, shuffle, self.seed)
        self._all_steps = plan.steps_per_epoch
        limit = 1.0 if trainer is None else trainer.limit_train_batches
        steps = limit if isinstance(limit, int) else int(limit * self._all_steps)
        setting = "overfit_batches" if overfits else "limit_train_batches"
        require(steps, f"trainer.{setting} is {limit}, which leaves none of an epoch's {self._all_steps:,} steps")
        return replace(plan, limit=steps) if steps < self._all_steps else plan

    def splitter(self, spec: BatchSpec | None = None, least_micro_batches: int | None = None) -> Splitter:
        """How steps are split for the attached module, or for a model with another `spec`."""
        spec = spec or self._attached_spec
        width = self.features.width if self.features else None
        drops_last_token = spec.prefix_trees and not spec.keeps_all_tokens
        return Splitter(
            Packer(self.share_prefixes and spec.prefix_trees, drops_last_token, width),
            spec.token_budget,
            least_micro_batches=least_micro_batches or self._least_micro_batches,
            ranks=spec.data_ranks,
            even_rows=spec.lockstep and not spec.prefix_trees,
            stages=spec.pipeline_stages,
            budget_overflow=spec.budget_overflow,
        )

    def train_dataloader(self) -> StepLoader:
        trainer = self._attached_trainer
        loader = self.loader_of("train", [])
        return replace(loader, remaining=lambda: rest_of_epoch(self.plan, trainer.global_step), length=self._all_steps)

    def val_dataloader(self) -> StepLoader | list[StepLoader]:
        return self._evaluation_loader("validation", "limit_val_batches") or []

    def test_dataloader(self) -> StepLoader:
        return self._evaluation_loader("test", "limit_test_batches")

    def _evaluation_loader(self, split: str, limit_name: str) -> StepLoader:
        """How many batches a split has depends on the devices, so a small share of them is rounded up to one."""
        steps = self.evaluation_steps(split)
        if self.trainer and 0 < getattr(self.trainer, limit_name) * len(steps) < 1:
            self._override(**{limit_name: 1})
        return self.loader_of(split, steps)

    def evaluation_steps(self, split: str) -> list[np.ndarray]:
        most = self.max_val_examples if split == "validation" else None
        return evaluation_steps(self.prepared.splits[split], self.splitter(), most, self.seed)

    def loader_of(
        self, split: str, steps: Sequence[np.ndarray], prefix_trees: bool | None = None, examples: Split | None = None
    ) -> StepLoader:
        """Serves `steps`, each of which lists examples of `split`.

        `prefix_trees` is for a second model, and `examples` take the places of the split's own.
        """
        spec = self._attached_spec
        if prefix_trees is not None:
            spec = replace(spec, prefix_trees=prefix_trees)
        examples = examples or self.prepared.splits[split]
        packed = Steps(examples, self.splitter(spec), spec.data_rank, one_source=split != "train")
        return StepLoader(packed, lambda: steps, len(steps), self.loader, spec.device)

    def packed(self, examples: Split, indices: np.ndarray) -> Step:
        """This rank's part of one step, packed at once and not by a loader."""
        return Steps(examples, self.splitter(), self._attached_spec.data_rank)[indices]

    def state(self, plan: Plan | None) -> DataState:
        train = self.prepared.splits["train"]
        validation = self.prepared.splits["validation"]
        is_sampled = self.max_val_examples is not None and self.max_val_examples < len(validation)
        sample = f", of which {self.max_val_examples} are drawn" if is_sampled else ""
        template = self.prepared.template
        return DataState(
            template_date=self.date.isoformat(),
            seed=self.seed,
            global_batch_size=None if self.global_batch_tokens else self.global_batch_size,
            global_batch_tokens=self.global_batch_tokens,
            shuffle=plan.shuffle if plan else self.shuffle,
            source_weights=[part.weight for part in train.parts],
            examples=len(train),
            digest=train.fingerprint,
            settings={
                "sources": [part.name for part in train.parts],
                **self.holdouts.amounts,
                "holdout_by": self.holdouts.by,
                "system_prompt": self.system_prompt,
                **self.encoding,
                "max_length": self.prepared.encoder.max_length,
                "chat_template": template.name if template else None,
                "chat_template_kwargs": self.chat_template_kwargs,
                "template_date": self.date.isoformat(),
                "legacy_rows": self.legacy_rows,
            },
            steps_per_epoch=plan.steps_per_epoch if plan else None,
            validation_rows=validation.rows,
            validation_digest=validation.fingerprint[:8] + sample,
            corrections={split: dict(self.prepared.corrections(split)) for split in ("train", "validation")},
        )

    def keep_date(self, saved: DataState | None) -> None:
        """Take the templates' date from a checkpoint, so that the tokens do not change at midnight."""
        if saved and not self._is_date_given:
            self.date = _day(saved.template_date)

    def _override(self, **settings: Any) -> None:
        """Change the Trainer's `settings` until the fit ends."""
        for name, value in settings.items():
            self._overridden.setdefault(name, getattr(self.trainer, name))
            setattr(self.trainer, name, value)

    def _restore(self) -> None:
        while self._overridden:
            setattr(self.trainer, *self._overridden.popitem())

    @property
    def _attached_trainer(self) -> L.Trainer:
        if self.trainer is None:
            raise UserError(_NOT_ATTACHED)
        return self.trainer

    @property
    def _attached_spec(self) -> BatchSpec:
        if self.batch_spec is None:
            raise UserError(_NOT_ATTACHED)
        return self.batch_spec


class SFTData(PostTrainingData):
    """Chats, prompts with completions, or raw text, for supervised fine-tuning."""

    pairs = False


class PreferenceData(PostTrainingData):
    """Pairs of a chosen and a rejected answer, for DPO and ORPO."""

    pairs = True


class FeedbackData(PostTrainingData):
    """Rows in any of SFT's layouts, each with a `label` that says whether its answer is good or bad, for KTO."""

    pairs = False

    def __init__(self, sources: Sources | None = None, *, score: Score = "last", **kwargs: Any) -> None:
        """Name the rows. All other settings are those of `SFTData`.

        Args:
            sources: The training rows: a path, a hub name or a `datasets.Dataset`, or a list of these or of sources.
            score: The turns that a row's label is about: the `last` answer, or with `assistant` every answer.
        """
        super().__init__(sources, score=score, **kwargs)
        problem = "would make the prompt a part of what is labelled"
        require(score != "all", f"score: all {problem}; use last or assistant")
        require(not self.encoding["score_source"], f"score_source {problem}; remove it")

    @property
    def row_kind(self) -> RowKind:
        return "feedback"


_NOT_ATTACHED = "the data takes its tokenizer from a module: pass both to a Trainer, or call `prepare`"
_NEEDS = {
    "fit": ("train", "data.sources"),
    "validate": ("validation", "data.holdout or data.val_sources"),
    "test": ("test", "data.test_holdout or data.test_sources"),
}


def _require_positive(**settings: int | None) -> None:
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be at least 1, not {value}")


def _day(text: str | None) -> datetime.date:
    try:
        return datetime.date.today() if text is None else datetime.date.fromisoformat(str(text))
    except ValueError:
        raise UserError(f"template_date must be written as in 2026-01-31, not {text}") from None
