"""The data sets, the chat template, and the size of a step."""

import os
import re
from typing import Any

from lit_llm.axolotl.conversion import Section, Translated
from lit_llm.axolotl.dataset_types import MODEL_S_OWN, RUN_S_CHOICE, RowLayout, layout_of
from lit_llm.axolotl.keys import MISSING, NO_EFFECT, KeyTable, settle_the_rest
from lit_llm.errors import require

_FILE = re.compile(r".*\.(?:jsonl?|csv|tsv|parquet|arrow|txt)(?:\.gz)?", re.IGNORECASE)
_FILE_TYPES = ("json", "csv", "parquet", "arrow", "text")  # which `datasets` takes as a path
_SHIPPED_TEMPLATES = ("alpaca", "chatml", "vicuna_v1", "none")

_NOT_NEEDED: KeyTable = {
    "found from the rows and the template": """
        ds_type message_field_* message_property_mappings field_thinking template_thinking_key split_thinking
    """,
    "each answer and its end are learned": "roles_to_train train_on_eos train_on_eot",
    "a teacher's stored log-probs are not read": "logprobs_field temperature",
    NO_EFFECT: "trust_remote_code preprocess_shards field field_* roles split data_files chat_template* conversation",
}
_MISSING: KeyTable = {
    **MISSING,
    "dropping the rows' system messages": "drop_system_message",
    "code that transforms rows": "input_transform",
}


def translate_data(config: Section) -> None:
    templates = _sources(config, "datasets", "data.sources", "train")
    if config.get("test_datasets", list):
        templates += _sources(config, "test_datasets", "data.val_sources", "test")
        config.skip(NO_EFFECT, "val_set_size")
    elif config.get("val_set_size", (int, float)):
        config.put("data.holdout", config.positive("val_set_size", (int, float)), "val_set_size")
    _chat_template(config, templates)
    config.put("data.max_length", config.positive("sequence_len", int, 512), "sequence_len")
    strategy = config.get("excess_length_strategy", str, "drop")
    config.put("data.overflow", "truncate" if strategy == "truncate" else "drop", "excess_length_strategy")
    if strategy not in ("truncate", "drop"):
        config.differs("over-long rows are dropped and counted, and do not stop the run", "excess_length_strategy")
    if config.get("rl"):
        config.skip(NO_EFFECT, "train_on_inputs")
    elif config.get("train_on_inputs", bool):
        config.put("data.score", "all", "train_on_inputs")
    if config.get("curriculum_sampling", bool):
        config.put("data.shuffle", False, "curriculum_sampling")
    if config.get("dataloader_drop_last", bool):
        config.differs("an epoch's last step is trained on, even if it is short", "dataloader_drop_last")


def translate_step_size(config: Section, data_ranks: int) -> None:
    """Axolotl sizes a step for one GPU. `data_ranks` GPUs get different rows."""
    keys = ("micro_batch_size", "gradient_accumulation_steps", "batch_size")
    rows = config.positive("micro_batch_size", int, 1) * config.positive("gradient_accumulation_steps", int, 1)
    rows = config.positive("batch_size", int, rows) * data_ranks
    if config.get("sample_packing", bool) and not config.get("rl"):
        tokens = rows * config.conversion.value_of("data.max_length")
        config.put("data.global_batch_tokens", tokens, *keys, "sample_packing", "sequence_len")
    else:
        config.put("data.global_batch_size", rows, *keys, "sample_packing")


def _sources(config: Section, key: str, setting: str, usual_split: str) -> list[str]:
    """Translates a list of data sets, and gives the chat templates that they ask for."""
    sources = []
    templates = []
    for number, given in enumerate(config.get(key, list, [])):
        dataset = config.within(f"{key}[{number}]", given)
        require(dataset.get("path", str), f"{key}[{number}] has no path")
        dataset.use("path", "type")
        layout = layout_of(dataset, config.get("rl", str))
        if layout is None:
            continue
        if layout.template:
            templates.append(_template_of(dataset, config) if layout.template == RUN_S_CHOICE else layout.template)
        sources += [Translated(place | _reading(layout), dataset.used) for place in _places(dataset, usual_split)]
        settle_the_rest(dataset, _NOT_NEEDED, _MISSING)
    config.put(setting, sources, key)
    return templates


def _reading(layout: RowLayout) -> dict[str, Any]:
    reading = {"format": layout.format, "columns": layout.columns, "roles": layout.roles}
    return {key: value for key, value in reading.items() if value}


def _places(dataset: Section, usual_split: str) -> list[dict[str, Any]]:
    """Where the rows are: one source, or one for each local file."""
    path = dataset.get("path", str)
    split = dataset.get("split", str)
    files = dataset.names("data_files")
    is_file = bool(_FILE.fullmatch(path)) or os.path.isfile(path)  # noqa: PTH113 (`Path` raises on a long name)
    is_folder = os.path.isdir(path) or path.startswith((".", "/", "~")) or path.endswith("/")  # noqa: PTH112
    if any("://" in name for name in (path, *files)):
        dataset.refuse("data at an address; download it", "path", "data_files")
    if is_file or (files and (is_folder or path in _FILE_TYPES)):
        if "[" in (split or ""):
            dataset.refuse("a slice of a local file; a source's `sample` draws a number of rows", "split")
        dataset.use(*([] if is_file else ["data_files"]))
        dataset.skip(NO_EFFECT, "name", "revision")
        return [{"path": name} for name in ([path] if is_file else files)]
    # Without a split, lit-llm would take the validation and test splits too.
    split = split or ("train" if files or is_folder else usual_split)
    place = {"path": path, "subset": dataset.get("name", str), "data_files": files, "split": split}
    place["revision"] = dataset.get("revision", str)
    dataset.use("name", "data_files", "split", "revision")
    return [{key: value for key, value in place.items() if value}]


def _template_of(dataset: Section, config: Section) -> str:
    """A name or Jinja. A data set's own comes before the run's."""
    dataset.use("chat_template", "chat_template_jinja", "conversation")
    for section in (dataset, config):
        name = section.get("chat_template", str) or section.get("conversation", str)
        jinja = section.get("chat_template_jinja", str)
        if jinja and name in (None, "jinja"):
            return jinja
        if name:
            return name
    return MODEL_S_OWN


def _chat_template(config: Section, templates: list[str]) -> None:
    keys = ("chat_template", "chat_template_jinja")
    wanted = list(dict.fromkeys(templates))
    if not wanted:
        config.skip("these rows go through no chat template", *keys, "chat_template_kwargs", "default_system_message")
        return
    template = next((one for one in wanted if one not in ("alpaca", "none")), wanted[0])
    is_name = re.fullmatch(r"\w+", template)
    if len(wanted) > 1:
        shown = template if is_name else "the given Jinja"
        config.differs(f"the data sets ask for different templates, but a run has one: {shown}", "datasets")
    asking = keys if template in map(config.get, keys) else ("datasets",)
    if template in _SHIPPED_TEMPLATES or not is_name:
        config.put("data.chat_template", template, *asking)
    elif template == MODEL_S_OWN:
        config.skip("the model's own template is the default", *keys)
    else:
        how = (
            f"the model's own template stands in for Axolotl's {template}. A model without one gets the Alpaca prompt, "
            "so give it a Jinja file as data.chat_template"
        )
        config.differs(how, *asking)
    config.skip("the data sets choose another template", *keys)
    if template in _SHIPPED_TEMPLATES:
        config.skip(NO_EFFECT, "chat_template_kwargs")
    else:
        config.copy("chat_template_kwargs", dict, "data.chat_template_kwargs")
    if config.get("default_system_message", str):
        config.put("data.system_prompt", config.get("default_system_message", str), "default_system_message")
        config.differs("it is the system message of each row that has none", "default_system_message")
