"""The checkpoint format: Lightning's dict, with one entry of ours that holds only plain data."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lit_llm.checkpoint import io
from lit_llm.checkpoint.history import RunHistory
from lit_llm.checkpoint.reference_table import ReferenceState
from lit_llm.checkpoint.saved_policy import SavedPolicy
from lit_llm.data.module import DataState
from lit_llm.errors import require
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.trainer_settings import LoopSettings

FORMAT_VERSION = 1
KEY = "lit_llm"

# The keys under which Lightning stores the states of our callbacks.
HISTORY_KEY = "History"
SAVER_KEY = "Checkpoints"
PATIENCE_KEY = "_Patience{'monitor': 'val/loss', 'mode': 'min'}"

_TIMER_KEY = "Timer"
_EARLY_STOPPING_PREFIX = "EarlyStopping"
_WEIGHT_PREFIX = "model."
_DATA_KEYS = {
    "seed": "seed_everything",
    "global_batch_size": "global_batch_size",
    "global_batch_tokens": "global_batch_tokens",
    "shuffle": "shuffle",
    "source_weights": "the sources' weights",
    "examples": "the number of training examples",
    "digest": "the digest of the training tokens (rows, features, template, tokenizer, length)",
}


@dataclass
class BestValidation:
    """The state of the callback that saves checkpoints. The fields are stored under these names."""

    best_loss: float = float("inf")
    best_step: int = 0
    best_cost: float = 0.0  # a monitored metric other than the loss, negated if higher is better


@dataclass(frozen=True)
class Checkpoint:
    """A typed view of the stored dict. A method that writes changes that dict in place."""

    stored: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path, verify: bool = False) -> Self:
        """Open one file, or a sharded folder. With `verify`, every byte is compared with its checksum."""
        return cls.of(io.read(path, verify), str(path))

    @classmethod
    def of(cls, stored: Any, name: str = "the checkpoint") -> Self:
        require(isinstance(stored, dict) and KEY in stored, f"{name} was not written by lit-llm")
        version = stored[KEY]["format_version"]
        require(version <= FORMAT_VERSION, f"{name} has format {version}, which needs a newer lit-llm than this one")
        return cls(stored)

    @classmethod
    def for_parent(cls, module_state: dict[str, Any], step: int, history: RunHistory) -> Self:
        """What a forked or spawned rank gives back as its module's state, since the parent has no model yet."""
        return cls({"state_dict": module_state, "global_step": step, "callbacks": {HISTORY_KEY: history.to_stored()}})

    @classmethod
    def from_child(cls, module_state: Mapping[str, Any]) -> Self | None:
        return cls(dict(module_state)) if KEY in module_state else None

    # Reading.

    @property
    def step(self) -> int:
        return self.stored["global_step"]

    @property
    def module_state(self) -> dict[str, Any]:
        return self.stored["state_dict"]

    @property
    def weights(self) -> dict[str, Tensor]:
        return weights_in(self.module_state)

    @property
    def policy(self) -> SavedPolicy:
        return SavedPolicy(**self.stored[KEY]["policy"])

    @property
    def module_name(self) -> str:
        return self.stored[KEY]["module"]

    @property
    def objective(self) -> str:
        return self.stored[KEY]["objective_name"]

    @property
    def objective_settings(self) -> dict[str, Any]:
        return self.stored[KEY]["objective"]

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        return self.stored[KEY]["settings"]["optimizer"]

    @property
    def optimizer_name(self) -> str:
        return self.optimizer_settings["name"]

    @property
    def schedule_settings(self) -> dict[str, Any]:
        return self.stored[KEY]["settings"]["schedule"]

    @property
    def router_aux_loss(self) -> float | None:
        return self.stored[KEY]["settings"].get("router_aux_loss")

    @property
    def loop_settings(self) -> dict[str, Any]:
        """The fields of `LoopSettings`. A checkpoint of 0.1.0 has only two, in its history."""
        if "loop" in self.stored[KEY]:
            return self.stored[KEY]["loop"]
        told = self.history.settings
        return {"gradient_clip_val": told["gradient_clip_val"] or 0.0, "precision": told["precision"]} if told else {}

    @property
    def active_set_state(self) -> dict[str, Any]:
        return self.stored[KEY].get("active_set", {})

    @property
    def best_validation(self) -> BestValidation:
        return BestValidation(**self.stored.get("callbacks", {}).get(SAVER_KEY, {}))

    @property
    def has_optimizer(self) -> bool:
        return bool(self.stored.get("optimizer_states"))

    @property
    def optimizer_state(self) -> dict[int, dict[str, Any]]:
        """The optimizer's counters and moments, by the number of each trained weight."""
        return self.stored["optimizer_states"][0]["state"]

    @property
    def history(self) -> RunHistory:
        return RunHistory.from_stored(self.stored.get("callbacks", {}).get(HISTORY_KEY, {}))

    @property
    def reference(self) -> ReferenceState | None:
        stored = self.stored[KEY].get("reference")
        return ReferenceState.from_stored(stored) if stored else None

    @property
    def frozen_digests(self) -> list[str | None]:
        """Of the weights of each frozen model, such as a teacher."""
        return self.stored[KEY].get("frozen_digests", [])

    @property
    def data_state(self) -> DataState | None:
        """It is stored under the name of the data's class, which need not be the class that resumes."""
        entries = (entry for entry in self.stored.values() if isinstance(entry, dict))
        stored = next((entry for entry in entries if {"template_date", "steps"} <= entry.keys()), None)
        if not stored:
            return None
        steps = {name: stored["steps"][key] for name, key in _DATA_KEYS.items()}
        return DataState(template_date=stored["template_date"], **steps, **stored.get("more") or self._told_of_data())

    def _told_of_data(self) -> dict[str, Any]:
        """The newer fields of `DataState`, as far as the history in a checkpoint of 0.1.0 has them."""
        history = self.history
        names = ("max_length", "score", "chat_template", "chat_template_kwargs")
        validation_rows = sum(source.rows for source in history.data if source.split == "validation")
        return {
            "settings": {name: history.settings[name] for name in names if name in history.settings},
            "steps_per_epoch": history.settings.get("steps_per_epoch"),
            "validation_rows": validation_rows if history.data else None,
            "validation_digest": None,
        }

    def module_arguments(self, module_name: str, changes: dict[str, Any]) -> dict[str, Any]:
        """The saved arguments, beside the model and its tuning, for a module of this class."""
        entry = self.stored[KEY]
        arguments = entry["settings"] | (entry["objective"] if entry["module"] == module_name else {})
        # A checkpoint must not be able to name code to run.
        for kind, name in (("loss", arguments.get("loss", "")), ("optimizer", self.optimizer_name)):
            is_code = "." in name and kind not in changes
            require(not is_code, f"the checkpoint was trained with the {kind} {name}; pass it as `{kind}`")
        return arguments | changes

    def load_policy(self, **changes: Any) -> Policy:
        """The trained policy on the CPU, without objective or optimizer. `changes` are to its model source."""
        policy = self.policy.untrained(**changes)
        self.restore(policy)
        own = policy.model.state_dict()
        policy.model.load_state_dict({name: own[name] for name in policy.unsaved} | self.weights)
        policy.model.eval()
        return policy

    def restore(self, policy: Policy) -> None:
        """Get `policy` ready to take the weights."""
        policy.active.load_state(self.active_set_state)
        policy.active.turn_to(max(self.step - 1, 0))  # the optimizer's state is that of the last step's active set
        self.policy.restore(policy, self.weights)

    # Writing.

    def write_module(self, policy: Policy, settings: ModuleSettings, objective_settings: dict[str, Any]) -> None:
        others = {name: value for name, value in self.module_state.items() if not name.startswith(_WEIGHT_PREFIX)}
        self.stored["state_dict"] = others | as_module_state(policy.to_save(self.weights))
        self.stored[KEY] = {
            "format_version": FORMAT_VERSION,
            "module": settings.module_name,
            "policy": vars(SavedPolicy.of(policy)),
            "active_set": policy.active.state(),
            "settings": {
                "optimizer": asdict(settings.optimizer) | {"lr": settings.lr},
                "schedule": asdict(settings.schedule),
                "gradient_checkpointing": settings.gradient_checkpointing,
                "attention": settings.attention,
                "kernels": settings.kernels,
                "compile": settings.compile,
                "tf32": settings.tf32,
                "router_aux_loss": settings.router_aux_loss,
            },
            "objective_name": settings.objective,
            "objective": objective_settings,
        }

    def write_data_state(self, data_class: type, state: DataState) -> None:
        steps = {key: getattr(state, name) for name, key in _DATA_KEYS.items()}
        more = {name: value for name, value in asdict(state).items() if name not in (*_DATA_KEYS, "template_date")}
        entry = self.stored.setdefault(data_class.__qualname__, {})
        entry.update(template_date=state.template_date, steps=steps, more=as_plain_data(more))

    def write_frozen_digests(self, digests: list[str | None]) -> None:
        if digests:
            self.stored[KEY]["frozen_digests"] = digests

    def write_loop_settings(self, loop: LoopSettings) -> None:
        self.stored[KEY]["loop"] = asdict(loop)

    def write_reference(self, state: ReferenceState) -> None:
        self.stored[KEY]["reference"] = state.to_stored()

    def forget_validations(self) -> None:
        """The best loss and the count of early stopping."""
        states = self.stored.get("callbacks", {})
        for key in list(states):
            if key in (SAVER_KEY, PATIENCE_KEY) or key.startswith(_EARLY_STOPPING_PREFIX):
                del states[key]

    def forget_elapsed_time(self) -> None:
        self.stored.get("callbacks", {}).pop(_TIMER_KEY, None)

    def place_loop(self, steps_per_epoch: int, max_epochs: int | None) -> None:
        """Write the position of Lightning's loop from the step alone.

        Lightning's own counters depend on the hook that saved them, and some of them resume a step or an epoch off.
        """
        epochs, steps_into_next = divmod(self.step, steps_per_epoch)
        if max_epochs is not None:
            epochs = min(epochs, max_epochs)  # Lightning refuses a checkpoint from beyond the run's end
        started = epochs + 1 if steps_into_next else epochs
        epoch = {"ready": epochs + 1, "started": started, "processed": epochs, "completed": epochs}

        def at_batch_end(count: int) -> dict[str, int]:
            return {"ready": count, "started": count, "processed": count, "completed": count - 1}

        loop = self.stored["loops"]["fit_loop"]
        loop.pop("epoch_loop.val_loop.batch_progress", None)
        loop["epoch_progress"] = {"total": epoch, "current": epoch}
        loop["epoch_loop.state_dict"] = {"_batches_that_stepped": self.step - 1}
        loop["epoch_loop.batch_progress"] = {
            "total": at_batch_end(self.step),
            "current": at_batch_end(steps_into_next),
            "is_last_batch": False,
        }


def as_plain_data(value: Any) -> Any:
    """`value` in JSON's types, with text for any other object."""
    return json.loads(json.dumps(value, default=str))


def weights_in(module_state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The policy's part of a module's state dict, by the policy's own names."""
    own = (name for name in module_state if name.startswith(_WEIGHT_PREFIX))
    return {name.removeprefix(_WEIGHT_PREFIX): module_state[name] for name in own}


def as_module_state(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {_WEIGHT_PREFIX + name: weight for name, weight in weights.items()}
