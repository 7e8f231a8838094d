"""Whether vLLM can serve an adapter, and with which flags. The rules are those of its loader in version 0.36."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from lit_llm.model.adapter_folders import CONFIG, read_config
from lit_llm.policy import Policy

_MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
_NAME = "tuned"
_REFUSED_OPTIONS = {
    "modules_to_save": "modules that are trained in full",
    "trainable_token_indices": "trained rows of the embeddings",
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "layer_replication",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
_FACTORS = (".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B")


@dataclass(frozen=True)
class ServedAdapter:
    """The config and the tensors' names of an adapter that was written for `policy`."""

    policy: Policy
    config: dict[str, Any]
    keys: list[str]

    @classmethod
    def read(cls, policy: Policy, folder: Path) -> Self | None:
        """None for an adapter that is not peft's."""
        if not (folder / CONFIG).is_file():
            return None
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            return cls(policy, read_config(str(folder)), list(file.keys()))

    @property
    def warning(self) -> str | None:
        advice = "Serve the merged model, which is a run's model/ and what `lit-llm export` writes."
        obstacles = self._obstacles()
        if obstacles:
            return f"vLLM cannot serve this adapter, which has {' and '.join(obstacles)}. {advice}"
        if any("lora_embedding" in key or ".lm_head." in key for key in self.keys):
            return f"vLLM serves an adapter on the embeddings or the head for some families only. {advice}"
        return None

    def command(self, base: str, revision: str | None, adapter: str) -> str | None:
        if self._obstacles():
            return None
        words = ["vllm", "serve", base]
        words += ["--revision", revision, "--tokenizer-revision", "main"] if revision else []
        words += ["--trust-remote-code"] if self.policy.source.trust_remote_code else []
        words += ["--tokenizer", adapter]  # vLLM would take the base's, and so miss the trained template
        words += ["--enable-lora", "--max-lora-rank", str(next(one for one in _MAX_RANKS if one >= self._rank))]
        if self.config.get("target_parameters"):
            module = json.dumps({"name": _NAME, "path": adapter, "is_3d_lora_weight": True})
            return shlex.join([*words, "--enable-mixed-moe-lora-format", "--lora-modules", module])
        return shlex.join([*words, "--lora-modules", f"{_NAME}={adapter}"])

    @property
    def _rank(self) -> int:
        return max([self.config.get("r", 1), *self.config.get("rank_pattern", {}).values()])

    def _obstacles(self) -> list[str]:
        config = self.config
        found = [what for option, what in _REFUSED_OPTIONS.items() if config.get(option)]
        if config.get("bias", "none") != "none":
            found.append("trained biases")
        others = [key for key in self.keys if not key.endswith(_FACTORS)]
        if others and not found:
            found.append(f"weights that are no LoRA factors, such as {others[0]}")
        if self._rank > _MAX_RANKS[-1]:
            found.append(f"a rank above {_MAX_RANKS[-1]}")
        if not self._has_known_experts():
            found.append("adapted parameters other than the experts' gate_up_proj and down_proj together")
        if self.policy.source.config_overrides:
            found.append("config_overrides that its base lacks")
        if self.policy.projector:
            found.append("a projector for features")
        return found

    def _has_known_experts(self) -> bool:
        """vLLM takes `experts.base_layer` for gate_up_proj and `experts` for down_proj, and needs both."""
        targets = [f".{name}" for name in self.config.get("target_parameters") or []]
        gates = {name.removesuffix(".gate_up_proj") for name in targets if name.endswith(".experts.gate_up_proj")}
        return set(targets) == {f"{owner}.{name}" for owner in gates for name in ("gate_up_proj", "down_proj")}
