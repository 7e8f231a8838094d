"""What a run's folder says of how it was trained: its base model, its data and its prompts."""

import pkgutil
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml

from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.io import DamagedCheckpoint
from lit_llm.data.module import PostTrainingData
from lit_llm.data.source import Source, listed
from lit_llm.data.system_prompt import read_system_prompt
from lit_llm.errors import UserError, first_line
from lit_llm.model.loading import ModelSource
from lit_llm.options import expanded
from lit_llm.run_folder import RunFolder
from lit_llm.seeds import DEFAULT_SEED

SOURCE_SETTINGS = ("sources", "val_sources", "test_sources")
COLUMN_SETTINGS = ("format", "columns", "roles", "text_only")  # those of a source that say what its rows mean


@dataclass(frozen=True)
class SavedRun:
    """A run folder, with the parts of its config.yaml that are needed to prompt and to judge its model."""

    folder: RunFolder
    seed: int
    model_arguments: dict[str, Any]
    data_path: str
    data_arguments: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """The run in `path`, or the run whose `model/` or `adapter/` that is."""
        folder = RunFolder(path)
        if not folder.config.is_file() and path.resolve().name in (folder.model.name, folder.adapter.name):
            folder = RunFolder(path.resolve().parent)
        if not (folder.config.is_file() and len(folder.contents()) > 1):
            return None
        try:
            config = yaml.safe_load(folder.config.read_bytes())
            if not config.keys() >= {"model", "data", "trainer"}:  # it is some other program's
                return None
            copies = {"system_prompt": str(folder.system_prompt)} if folder.system_prompt.is_file() else {}
            seed = config.get("seed_everything")
            return cls(
                folder,
                seed=seed if type(seed) is int else DEFAULT_SEED,
                model_arguments=config["model"]["init_args"],
                data_path=config["data"]["class_path"],
                data_arguments=config["data"]["init_args"] | copies,
            )
        except (yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{folder.config} is not as `fit` wrote it ({first_line(error)}); restore it") from error

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The last one, which a finished run can do without."""
        try:
            return Checkpoint.read(self.folder.last) if self.folder.last.exists() else None
        except DamagedCheckpoint:
            return None

    def base(self, trust_remote_code: bool) -> ModelSource:
        """The model as it was before this run."""
        given = self.model_arguments | {"tokenizer_source": self.model_arguments.get("tokenizer")}
        origin = {one.name: expanded(given[one.name]) for one in fields(ModelSource) if given.get(one.name) is not None}
        if isinstance(origin.get("adapters"), str):
            origin["adapters"] = [origin["adapters"]]
        origin["init_from"] = expanded((given.get("tuning") or {}).get("init_args", {}).get("init_from"))
        if self.checkpoint and self.checkpoint.policy.origin["pretrained"]:
            origin = self.checkpoint.policy.origin  # whose folders are found from any working directory
        source = ModelSource(**origin)
        return replace(source, adapters=source.adapter_folders, init_from=None, trust_remote_code=trust_remote_code)

    @property
    def data_class(self) -> type[PostTrainingData]:
        try:
            return pkgutil.resolve_name(self.data_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"{self.data_path} cannot be imported ({error}); is its folder on PYTHONPATH?") from error

    @property
    def compares_per_token(self) -> bool:
        """Whether its loss compares a pair's mean log-probs per token, and not their sums."""
        return self.model_arguments.get("loss") in ("ipo", "simpo", "orpo")

    @property
    def sources(self) -> list[Source]:
        """Those that it was trained on."""
        return listed(self.data_arguments.get("sources"), "sources")

    @property
    def paths(self) -> list[str]:
        """Of the sources of all its splits."""
        return [one["path"] for name in SOURCE_SETTINGS for one in listed(self.data_arguments.get(name), name)]

    @property
    def column_settings(self) -> list[dict[str, Any]]:
        """Each way in which its training sources' columns were read."""
        settings = [{key: value for key, value in one.items() if key in COLUMN_SETTINGS} for one in self.sources]
        return [one for place, one in enumerate(settings) if one not in settings[:place]]

    @property
    def system_prompt(self) -> str | None:
        given = self.data_arguments.get("system_prompt")
        return read_system_prompt(given) if given else None
