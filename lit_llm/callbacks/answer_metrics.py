"""Answers the held-out rows at each validation, and logs the metrics that `lit-llm evaluate` would give them."""

from collections.abc import Sequence
from functools import partial

import lightning as L
import numpy as np
import torch

from lit_llm.callbacks.module_view import view_of
from lit_llm.callbacks.samples import require_no_pipeline
from lit_llm.data.loader import evaluation_sample
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import require
from lit_llm.evaluation.metrics import ANSWER_METRICS, References, own_metrics
from lit_llm.evaluation.questions import Question, question_in, stop_token_ids
from lit_llm.inference.batching import BatchGenerator, Completion
from lit_llm.inference.sampling import Decoding
from lit_llm.seeds import seeded
from lit_llm.strategies.names import backend_of


class AnswerMetrics(L.Callback):
    """`metrics` are the names of shipped ones, or `module.function`. Training goes on as if nothing had been asked."""

    def __init__(self, metrics: Sequence[str], max_new_tokens: int = 128) -> None:
        self.shipped = [name for name in metrics if name in ANSWER_METRICS]
        self.own = own_metrics([name for name in metrics if name not in ANSWER_METRICS])
        self.decoding = Decoding(max_new_tokens)

    def questions(self, data: PostTrainingData, split: str) -> list[Question]:
        """Those of the rows that are scored. Refuses rows that the metrics do not apply to."""
        encoder = data.prepared.encoder
        require(not encoder.placeholder, "validation.metrics cannot answer rows with features; remove them")
        scores_prompts = encoder.score == "all" or encoder.score_source
        require(not scores_prompts, "validation.metrics cannot go with data.score: all or score_source; remove one")
        examples = data.prepared.splits[split]
        most = data.max_val_examples if split == "validation" else None
        found = []
        for index in evaluation_sample(len(examples), most, data.seed):
            part, entry = examples.locate(index)
            found.append(question_in(examples[index], part.corpus.status(entry).truncated, encoder.template))
        questions = [question for question in found if question]
        require(questions, f"validation.metrics needs {split} rows with a prompt and a whole answer; remove them")
        applicable = References([question.reference for question in questions]).applicable
        for name in self.shipped:
            problem = f"{name} needs {ANSWER_METRICS[name]}, which the {split} rows do not have"
            require(name in applicable, f"validation.metrics: {problem}; choose from {', '.join(applicable)}")
        return questions

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        require_no_pipeline(backend_of(trainer.strategy), "validation.metrics")

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log(trainer, pl_module, "validation", "val")

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log(trainer, pl_module, "test", "test")

    def _log(self, trainer: L.Trainer, pl_module: L.LightningModule, split: str, prefix: str) -> None:
        questions = self.questions(view_of(pl_module).data, split)
        answers = self._answers(trainer, pl_module, questions)
        references = References([question.reference for question in questions])
        metrics = {name: references.measure(name, answers) for name in self.shipped}
        metrics |= {name: references.measure_own(name, function, answers) for name, function in self.own.items()}
        for name, measurement in metrics.items():
            # Every rank has the same value, so their maximum is that value.
            pl_module.log(f"{prefix}/{name}", measurement.value, batch_size=1, reduce_fx="max", sync_dist=True)

    def _answers(self, trainer: L.Trainer, pl_module: L.LightningModule, questions: list[Question]) -> list[Completion]:
        """Ranks with a whole model share the rows out. A sharded model answers only with every rank's help."""
        module = view_of(pl_module)
        backend = backend_of(trainer.strategy)
        template = module.data.prepared.encoder.template
        ranks = 1 if backend.shards else trainer.world_size
        own = np.array_split(np.arange(len(questions)), ranks)[trainer.global_rank % ranks]
        prompts = [questions[number].prompt for number in own]
        stops = stop_token_ids(template)
        generator = BatchGenerator(module.policy.model, template.tokenizer, prompts, stops, self.decoding)
        with seeded(0, "answers", device=backend.device), backend.autocast():
            answers = [answer for _, answer in backend.call(partial(sorted, generator))]
        if ranks == 1:
            return answers
        by_rank: list[list[Completion]] = [[] for _ in range(ranks)]
        torch.distributed.all_gather_object(by_rank, answers)
        return [answer for of_rank in by_rank for answer in of_rank]
