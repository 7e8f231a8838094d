"""The parts of a model that text never reaches, such as a vision tower. They stay frozen, and on the CPU."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.model.architecture import text_model
from lit_llm.model.copying import copy_with
from lit_llm.model.layers import layers_of


class SetAside(nn.Module):
    """Takes a tower's place in the model, and hides it from `parameters`, `modules` and `to`.

    So no tuning, optimizer or strategy sees the tower. The state dict still has its tensors, under their own names.
    """

    tower: nn.Module

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        vars(self)["tower"] = tower  # an ordinary assignment would make it a child
        self.register_load_state_dict_pre_hook(SetAside._load)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A tower that is called after all goes to the device of its input, and stays there."""
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return self.tower.to(first.device)(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.tower.state_dict(*args, **kwargs)

    def _load(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        own = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
        self.tower.load_state_dict(own, strict=bool(own))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tower":
            raise AttributeError(name)
        return getattr(self.tower, name)

    def __deepcopy__(self, memo: dict) -> Self:
        return type(self)(self.tower)  # it never changes, so copies of the model share it


def tower_names(model: nn.Module) -> list[str]:
    """Each outermost module that has weights and that text never reaches. `model` must have none set aside."""
    text = text_model(model)
    stack = layers_of(model)
    root = next(part for part in model.modules() if isinstance(part, PreTrainedModel))
    ends = [root.get_input_embeddings(), root.get_output_embeddings()]
    for_text = {weight for part in (stack, *filter(None, ends)) for weight in part.parameters()}
    in_text = set(text.modules())
    # Layers that attend to an image are skipped when there is none.
    towers = {stack[number] for number in getattr(text.config, "cross_attention_layers", ()) if number < len(stack)}
    for part in root.modules():
        weights = set(part.parameters())
        if weights and not weights & for_text and (part not in in_text or _has_other_model(part, text)):
            towers.add(part)
    names = [name for name, part in model.named_modules() if part in towers]
    return [name for name in names if not is_within(name.rpartition(".")[0], names)]


def _has_other_model(module: nn.Module, text: PreTrainedModel) -> bool:
    configs = [getattr(text.config, key, None) for key in text.config.sub_configs]
    models = (part for part in module.modules() if isinstance(part, PreTrainedModel))
    return any(part.config is config for part in models for config in configs)


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Whether `name` is one of these modules, or a part of one."""
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def freeze_unreached(model: nn.Module, towers: list[str]) -> None:
    """Freeze the weights to which a loss on text gives no gradient."""
    for name in towers:
        model.get_submodule(name).requires_grad_(False)
    in_text = set(text_model(model).modules())
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part not in in_text:
            for weight in part.parameters(recurse=False):  # such as the embedding that ends a row of image patches
                weight.requires_grad_(False)
        if is_indexer(part):
            part.requires_grad_(False)


def is_indexer(module: nn.Module) -> bool:
    """Sparse attention's indexer only picks the keys that a query sees, and picking has no gradient."""
    return type(module).__name__.endswith("Indexer")


def set_aside(model: nn.Module, towers: list[str]) -> None:
    for name in towers:
        tower = model.get_submodule(name)
        if not isinstance(tower, SetAside):
            model.set_submodule(name, SetAside(tower))


def put_back(model: nn.Module) -> None:
    for name, part in list(model.named_modules()):
        if isinstance(part, SetAside):
            model.set_submodule(name, part.tower)


def with_towers(model: PreTrainedModel) -> PreTrainedModel:
    """A model of the same weights, in which no tower is set aside."""
    whole = copy_with(model, {id(weight): weight for weight in model.parameters()})
    put_back(whole)
    return whole


def weights_aside(model: nn.Module) -> list[nn.Parameter]:
    return [weight for part in model.modules() if isinstance(part, SetAside) for weight in part.tower.parameters()]
