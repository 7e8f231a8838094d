"""The base class of tunings, and full fine-tuning."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from lit_llm.errors import UserError
from lit_llm.model.loading import ModelSource
from lit_llm.model.towers import freeze_unreached, put_back, set_aside, tower_names
from lit_llm.tuning.active import ActiveSet


class Tuning:
    """Chooses the weights that training changes. The base class trains all of them. Subclasses are dataclasses."""

    lr_factor: ClassVar[float] = 1.0  # multiplies the objective's default learning rate
    freezes_base: ClassVar[bool] = False  # if so, the base has no fp32 master weights, and checkpoints leave it out
    changes_active_set: ClassVar[bool] = False  # if so, a strategy with fixed trainable weights is not supported
    of_the_machine: ClassVar[tuple[str, ...]] = ()  # settings that do not affect the result, so may change on resume

    @property
    def quantizes(self) -> bool:
        """Whether some weights are quantised during training."""
        return False

    @property
    def keeps_prequantized(self) -> bool:
        """Whether the layers that are quantised in the base's files stay so."""
        return False

    @property
    def starting_adapter(self) -> str | None:
        """The folder of the adapter that training goes on from."""
        return None

    @property
    def needs_whole_weights(self) -> str | None:
        """The name of a method in use that cannot compute on a tensor-parallel or expert-parallel shard."""
        return None

    @property
    def starts_as_base(self) -> bool:
        """Whether at step 0 the model computes just what it did before `apply`."""
        return not self.quantizes

    @property
    def can_be_switched_off(self) -> bool:
        """Whether `switched_off` gives the model as it was at step 0."""
        return False

    def switched_off(self, model: PreTrainedModel) -> AbstractContextManager:
        raise NotImplementedError

    def active_set(self, model: PreTrainedModel, seed: int) -> ActiveSet:
        return ActiveSet(model)

    def apply(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        """Make `model` ready to train. The embeddings of `new_tokens` are untrained, so they must be trainable."""
        return model

    def for_source(self, source: ModelSource) -> Self:
        """The tuning as it applies to this model, whose files may be quantised already."""
        return self

    def as_in_0_1(self) -> Self:
        """The tuning whose `apply` chooses the weights that it chose in 0.1.0, for a checkpoint of that release."""
        return self

    def lr_factor_for(self, source: ModelSource) -> float:
        """`lr_factor`, for a tuning in which that depends on the model."""
        return self.lr_factor

    def resuming(self, saved: dict[str, Any]) -> Self:
        """The tuning with which to open a checkpoint whose own is described by `saved`, if a default has changed."""
        return self

    def summary(self, model: PreTrainedModel) -> str | None:
        """For the plan before training: the parts that `apply` has chosen, where that is not plain from its name."""
        return None

    def merged(self, model: PreTrainedModel) -> PreTrainedModel:
        """A plain transformers model that computes the same as `model`. `model` is not changed."""
        return model

    def save_adapter(self, model: PreTrainedModel, folder: Path) -> None:
        raise UserError(f"{type(self).__name__} tuning has no adapter; export the whole model")

    def describe(self) -> dict[str, Any]:
        """The tuning in the form that a config has."""
        settings: dict[str, Any] = asdict(self) if is_dataclass(self) else {}
        init_args = {name: value for name, value in settings.items() if name not in self.of_the_machine}
        return {"class_path": type(self).__name__, "init_args": init_args}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Tuning":
        # Only classes that are imported already: a checkpoint must not be able to name code to run.
        name = description["class_path"]
        subclasses = cls.__subclasses__()
        while subclasses:
            subclass = subclasses.pop(0)
            if subclass.__name__ == name:
                return subclass(**description.get("init_args", {}))
            subclasses += subclass.__subclasses__()
        raise UserError(f"the tuning {name} is unknown; import its class first, or give `lit-llm export` its --tuning")


def tuned(
    model: PreTrainedModel, tuning: Tuning, new_tokens: list[int], as_in_0_1: bool = False
) -> tuple[PreTrainedModel, list[str]]:
    """`model` with `tuning` applied, and the names of its towers, which are frozen and set aside."""
    if as_in_0_1:
        return tuning.as_in_0_1().apply(model, new_tokens), []
    put_back(model)  # a model that was passed in built may have been in training before
    towers = {model.get_submodule(name) for name in tower_names(model)}
    model = tuning.apply(model, new_tokens)
    names = [name for name, part in model.named_modules() if part in towers]
    freeze_unreached(model, names)
    set_aside(model, names)
    return model, names


@dataclass
class Full(Tuning):
    """Train every weight."""
