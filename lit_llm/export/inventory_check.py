"""Compares an export's files and tensors with its base's."""

from pathlib import Path

from transformers import GenerationConfig

from lit_llm.errors import require
from lit_llm.export.tokenizer_files import is_tokenizer_file
from lit_llm.model.base_folder import BaseFolder
from lit_llm.model.weight_files import tensor_files
from lit_llm.terminal import listing


def compare_with_base(folder: Path, base: BaseFolder, has_same_tensors: bool) -> str | None:
    """Raises what the export has lost. Gives a warning if it only names tensors otherwise.

    `has_same_tensors` is false where quantising, or a change of the config, gives it other tensors by design.
    """
    GenerationConfig.from_pretrained(folder).validate(strict=True)
    lacking = [name for name in base.files if not (folder / name).is_file() and not is_tokenizer_file(name)]
    require(not lacking, f"it lacks the base's {listing(lacking)}")
    if not has_same_tensors:
        return None
    exported = tensor_files(folder).keys()
    published = base.inventory.dtypes.keys() - set(base.lost)
    lacking = sorted(published - exported)
    if lacking and exported - published - {"lm_head.weight"}:
        return f"the export names some tensors otherwise than its base, which has {listing(lacking, 3)}"
    require(not lacking, f"it lacks tensors of the base: {listing(lacking, 3)}")
    return None
