"""The settings of an export."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from lit_llm import terminal
from lit_llm.errors import require
from lit_llm.export.licenses import license_problem
from lit_llm.extras import require_package

Dtype = Literal["float32", "bfloat16", "float16", "base"]
Quantization = Literal["int8", "int4"]
Gguf = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m"]
Which = Literal["last", "best"]

ORIGINAL = "original"
_HUB_PART = r"\w(?:[\w.-]{0,94}\w)?"


@dataclass(frozen=True)
class ExportOptions:
    """What a finished run writes, and where that is uploaded to.

    Attributes:
        model: Write `model/`, the result for plain transformers.
        checkpoint: Export the last step, or the checkpoint with the best `validation.monitor`.
        dtype: The dtype of the model's weights, or `base` for the base checkpoint's. By default as trained; float16
            beside int8, bfloat16 beside int4.
        quantize: Store the linear layers in 8 or 4 bits, with bitsandbytes.
        compare: Load the export again, and compare it with the trained model on a few rows.
        license: The licence to name in the model card, as the hub spells it, such as apache-2.0.
        hub_repo: Upload the model, or without one the adapter, to this hub repository, given as owner/name.
        metrics_repo: Also upload the run's metrics to this data set repository, given as owner/name.
        public: Make those repositories public. By default they are private, and a public one is refused.
        merge_into: With `original`, a QLoRA adapter is merged into the unquantised base, and not the rounded one.
            For a base whose files are quantised, the name or folder of the model that it was made from.
        gguf: Add a GGUF file of this type, by llama.cpp's converter, and a Modelfile for Ollama.
    """

    model: bool = True
    checkpoint: Which = "last"
    dtype: Dtype | None = None
    quantize: Quantization | None = None
    compare: bool = True
    license: str | None = None
    hub_repo: str | None = None
    metrics_repo: str | None = None
    public: bool = False
    merge_into: str | None = None
    gguf: Gguf | None = None

    def __post_init__(self) -> None:
        for name, kind in (("checkpoint", Which), ("dtype", Dtype), ("quantize", Quantization), ("gguf", Gguf)):
            value = getattr(self, name)
            choices = get_args(kind)
            is_unset = value is None and name != "checkpoint"
            require(is_unset or value in choices, f"the export's {name} is one of {', '.join(choices)}, not {value}")
        require(not (self.gguf and self.quantize), "llama.cpp cannot convert a quantised model; set gguf or quantize")
        for name in ("dtype", "quantize", "gguf", "merge_into"):
            require(self.model or not getattr(self, name), f"export.{name} is set, but export.model is false")
        for name in ("hub_repo", "metrics_repo"):
            # The value is not repeated, since a token may have been pasted in its place.
            require(getattr(self, name) is None or is_hub_id(getattr(self, name)), f"{name} is written as owner/name")
        for name in ("metrics_repo", "public"):
            require(self.hub_repo or not getattr(self, name), f"{name} is for an upload, so it needs hub_repo")
        require(
            self.license is None or re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", self.license),
            f'license is one of the hub\'s identifiers, such as mit, apache-2.0 or other, not "{self.license}"',
        )
        if problem := license_problem(self.license):
            require(not self.hub_repo, problem)
            terminal.warn(problem)
        base = self.merge_into
        is_base = base in (None, ORIGINAL) or is_hub_id(str(base)) or Path(str(base)).expanduser().is_dir()
        require(is_base, f'merge_into is {ORIGINAL}, a model\'s folder or its owner/name, not "{base}"')
        if self.quantize:
            require_package("bitsandbytes", f"an export in {self.quantize}")


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(f"{_HUB_PART}/{_HUB_PART}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)
