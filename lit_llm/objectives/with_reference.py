"""The base of the objectives that compare the policy with a reference."""

from typing import Any

import numpy as np

from lit_llm.checkpoint.format import Checkpoint
from lit_llm.data.dataset import Split
from lit_llm.data.loader import steps_until_repeats
from lit_llm.objectives.reference import Reference, Wanted
from lit_llm.options import expanded
from lit_llm.training.module import PostTrainingModule


class ModuleWithReference(PostTrainingModule):
    """Has the reference's log-probs ready before they are needed, and keeps them in checkpoints."""

    uses_dropout = False
    reference: Reference | None = None

    def use_reference(self, name: str | None) -> None:
        """In `__init__`, ask for a reference: a hub name or a folder, or with None the policy at step 0."""
        self.settings.has_reference = True
        self.settings.reference = expanded(name)
        self.reference = Reference(self.settings.reference)

    def reference_examples(self, split: str) -> Split:
        """What the reference scores for each example of the split."""
        return self.data.prepared.splits[split]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.reference:
            self.reference.forget_indices()

    def on_train_start(self) -> None:
        super().on_train_start()
        # The validation rows come now too, while the policy may still be its own reference.
        self._require_reference("train", "validation")

    def on_validation_start(self) -> None:
        self._require_reference("validation")

    def on_test_start(self) -> None:
        self._require_reference("test")

    def _require_reference(self, *splits: str) -> None:
        if self.reference:
            lacking = [split for split in splits if not self.reference.has(split)]
            work = {split: Wanted(self.reference_examples(split), self._steps_to_come(split)) for split in lacking}
            self.reference.require(work, self.runner.placed, self.data, self.is_fitting)

    def _steps_to_come(self, split: str) -> list[np.ndarray]:
        """The reference takes training's own steps, so that DPO's first margin is exactly 0 in any precision."""
        if split == "train":
            return steps_until_repeats(self.data.plan, self.global_step, self.total_steps)
        return self.data.evaluation_steps(split)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.reference:
            Checkpoint(checkpoint).write_reference(self.reference.state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.reference:
            self.reference.restore(Checkpoint(checkpoint).reference, self.policy, self.objective)
