"""Loads an export again, and says whether it is the model that was trained."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil
import torch
from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedModel

from lit_llm.errors import first_line, require
from lit_llm.export.adapter_files import bare_base
from lit_llm.export.comparison import LIMITS, Difference, ReferenceLogits, precision_of, probe_rows
from lit_llm.export.inventory_check import compare_with_base
from lit_llm.export.options import Quantization
from lit_llm.inference.loading import device_with_room, load_model, weight_files
from lit_llm.model.base_folder import BaseFolder
from lit_llm.model.config import listed_ids
from lit_llm.policy import Policy

_HEADROOM = 1.5  # a loaded model's memory with its activations and logits, over the size of its weights


@dataclass
class Verification:
    """The comparison of one export with `policy`. Its methods raise nothing, and record their findings in its fields.

    Attributes:
        rows: Token ids from the run's data, if they are known.
        device: Where the models compute, even if their weights are on the CPU.
        difference: Between the reloaded export and the trained model.
        skipped: Why no difference was measured.
        warning: A finding that may make the export unusable.
        error: Why the export is not the trained model.
    """

    policy: Policy = field(repr=False)
    rows: list[list[int]] = field(repr=False)
    device: torch.device = field(repr=False)
    difference: Difference | None = None
    skipped: str | None = None
    warning: str | None = None
    error: str | None = None

    @property
    def summary(self) -> str:
        if self.difference:
            return f"Reloaded and compared with the trained model: {self.difference}."
        return f"Not compared with the trained model: {self.skipped or 'the check failed before that'}."

    def merge(self, merged: PreTrainedModel) -> None:
        """Verify a merge before it is rounded. Rounding could hide an error as large as the adapter's whole effect."""
        with self._recording():
            difference = self._reference.difference(merged)
            is_close = difference.error <= LIMITS[self._reference.coarsest(precision_of(merged))]
            require(is_close, f"merging changed the model: {difference}")

    def model(self, folder: Path, quantization: Quantization | None, base: BaseFolder | None = None) -> None:
        with self._recording():
            self._require_tokenizer(folder)
            size = sum(file.stat().st_size for file in weight_files(folder))
            device = device_with_room(int(_HEADROOM * size), self.device)
            if device.type == "cuda" or self._fits_on_cpu(size):
                model = load_model(str(folder), device, trust_remote_code=self.policy.source.trust_remote_code)
                stops = set(self.policy.chat.stop_token_ids if self.policy.chat else [])
                require(stops <= set(listed_ids(model.generation_config.eos_token_id)), "it lacks the stop token")
                self._compare(model, quantization)
            if base:
                is_quantized = quantization or "quantization_config" in base.inventory.config
                has_same_tensors = not is_quantized and not self.policy.source.config_overrides
                self.warning = compare_with_base(folder, base, has_same_tensors) or self.warning

    def adapter(self, folder: Path) -> None:
        source = bare_base(self.policy.source)
        tuning = self.policy.tuning
        weights = list(self.policy.model.parameters())
        with self._recording():
            self._require_tokenizer(folder)
            if tuning.quantizes and (not tuning.keeps_prequantized or getattr(tuning, "quantize", None)):
                self.skipped = "it was trained on a quantised base, and the merged model is what is compared"
            elif not source.can_be_reloaded:
                self.skipped = "its base was built in memory, and cannot be loaded again"
            elif self._fits_on_cpu(sum(one.nbytes for one in weights)):
                base, _ = source.load(min((one.dtype for one in weights), key=lambda dtype: dtype.itemsize), seed=0)
                device = device_with_room(int(_HEADROOM * sum(one.nbytes for one in weights)), self.device)
                self._compare(PeftModel.from_pretrained(base, folder, torch_device="cpu").to(device), None)

    @cached_property
    def _reference(self) -> ReferenceLogits:
        source = self.policy.source
        added = [*source.special_tokens.values(), *source.added_tokens]
        return ReferenceLogits(self.policy.model, probe_rows(source.tokenizer, self.rows, added), self.device)

    def _compare(self, model: PreTrainedModel, quantization: Quantization | None) -> None:
        self.difference = self._reference.difference(model)
        precision = self._reference.coarsest(quantization or precision_of(model))
        advice = "; the range of float16 may be too small for it, so try bfloat16" if precision == "float16" else ""
        require(math.isfinite(self.difference.error), f"its logits are not finite{advice}")
        excess = f"its logits differ by {self.difference.error:.1e}, and {precision} explains {LIMITS[precision]:.1e}"
        if self.difference.error > LIMITS[precision]:
            require(quantization, excess)
            self.warning = f"the model takes quantising badly: {excess}. Try its answers before you rely on it."

    def _require_tokenizer(self, folder: Path) -> None:
        source = self.policy.source
        chat = self.policy.chat
        saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        require(saved.get_vocab() == source.tokenizer.get_vocab(), "its tokenizer has other tokens")
        template = chat.template if chat and chat.template is not None else source.tokenizer.chat_template
        require(saved.chat_template == template, "its chat template is another one")

    def _fits_on_cpu(self, size: int) -> bool:
        if self.policy.is_mapped:  # the reloaded model is mapped from files too, so any size fits
            return True
        needed = _HEADROOM * size
        free = psutil.virtual_memory().available
        if needed > free:
            self.skipped = f"it is too large, as that takes {needed / 1e9:.3g} GB and {free / 1e9:.3g} GB are free"
        return needed <= free

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            self.skipped = "it is too large, and memory ran out"
        except Exception as error:  # whatever stops the reload here would stop the export's users too
            self.error = self.error or first_line(error)
