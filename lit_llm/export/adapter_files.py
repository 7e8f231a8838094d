"""Writes the one adapter that gives the trained model on its base."""

import json
import math
import re
from dataclasses import replace
from functools import reduce
from pathlib import Path

from peft import PeftModel
from torch import Tensor

from lit_llm.model.adapter_folders import CONFIG, write_record
from lit_llm.model.adapter_merge import names_in_whole
from lit_llm.model.adapter_stage import AdapterStage
from lit_llm.model.architecture import text_only_view
from lit_llm.model.loading import ModelSource
from lit_llm.policy import Policy
from lit_llm.tuning.lora_combined import save_combined


def save_adapter(policy: Policy, folder: Path) -> None:
    source = policy.source
    if not isinstance(policy.model, PeftModel):
        policy.tuning.save_adapter(policy.model, folder)
        return
    is_text_only = source.auto_class is not bare_base(source).auto_class  # a run that began under 0.1.0
    if source.stages or is_text_only:
        _save_combined(policy, is_text_only, folder)
    else:
        policy.tuning.save_adapter(policy.model, folder)
    config = json.loads((folder / CONFIG).read_bytes()) | {"revision": base_revision(source)}
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    write_record(source.adapter_digests, folder)


def bare_base(source: ModelSource) -> ModelSource:
    """What the exported adapter is loaded on: the class that the base ships as, with no earlier adapter."""
    return replace(source, adapters=[], init_from=None, tokenizer_source=source.tokenizer, as_in_0_1=False)


def base_revision(source: ModelSource) -> str | None:
    """The revision that was asked for, or else the commit that a hub model was loaded at."""
    folder = None if source.revision or Path(source.name).is_dir() else source.folder
    return folder.name if folder and re.fullmatch("[0-9a-f]{40}", folder.name) else source.revision


def _save_combined(policy: Policy, is_text_only: bool, folder: Path) -> None:
    meta_model = bare_base(policy.source).resized_meta_model()
    rename = names_in_whole(meta_model, text_only_view(meta_model) if is_text_only else None)
    stage = reduce(AdapterStage.then, [*policy.source.stages, AdapterStage.of(policy.model)]).renamed(rename)
    config = policy.model.active_peft_config
    scaling = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)

    def merged() -> dict[str, Tensor]:
        return {rename(name): weight for name, weight in policy.tuning.merged(policy.model).state_dict().items()}

    save_combined(stage, meta_model, scaling, merged, folder)
