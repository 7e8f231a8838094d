"""The model card, with the loss plot and the metrics beside it."""

import csv
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from lit_llm.checkpoint.history import Curve, RunHistory
from lit_llm.export.adapter_files import bare_base, base_revision
from lit_llm.export.markdown import fenced, folder_name, inline, public, table
from lit_llm.export.options import ExportOptions, is_hub_id
from lit_llm.export.plot import loss_plot
from lit_llm.export.verification import Verification
from lit_llm.export.vllm_adapter import ServedAdapter
from lit_llm.policy import Policy
from lit_llm.secrets import scrub_text
from lit_llm.terminal import counted

PLOT = "loss.svg"
METRICS = "metrics.csv"

_METHOD_LOSSES = ("ipo", "simpo", "orpo", "apo_zero")  # known as methods of their own
_QUANTIZATIONS = {"int8": "int8 (LLM.int8)", "int4": "4 bits (NF4)"}
_USAGE = """\
{peft}from transformers import {auto_class}, AutoTokenizer

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name{trust})
{loading}

{prompt}
output = model.generate(**inputs.to(model.device), max_new_tokens=64{stops})
print(tokenizer.decode(output[0]))"""
_CHAT_PROMPT = """\
messages = [{system}{{"role": "user", "content": "Why is the sky blue?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
_TEXT_PROMPT = """\
# Trained on bare text, with no chat template.
inputs = tokenizer("The sky is blue because", return_tensors="pt")"""


@dataclass(frozen=True)
class ModelCard:
    """Describes an export of `policy`: a model in `dtype`, or with None its adapter."""

    policy: Policy
    history: RunHistory
    options: ExportOptions
    dtype: str | None
    served: ServedAdapter | None = None

    def write(self, folder: Path, verification: Verification | None = None) -> None:
        curves = self.history.curves
        plot = loss_plot(curves)
        if plot:
            (folder / PLOT).write_text(plot, encoding="utf-8")
        if curves:
            _write_metrics(curves, folder / METRICS)
        sections = {
            "Use": fenced(self._usage(), "python"),
            "Serve": self._serving() if self.dtype else "",
            "Serve the adapter": self._adapter_serving(),
            "Results": self._results(has_plot=bool(plot)),
            "Data": self._data(),
            "Settings": fenced(_as_yaml(self._settings()), "yaml"),
            "Export check": _findings(verification),
        }
        title = self.options.hub_repo.partition("/")[2] if self.options.hub_repo else f"{self._base}, fine-tuned"
        parts = [f"---\n{_as_yaml(self._metadata())}---", f"# {inline(title)}", self._introduction()]
        parts += [f"## {heading}\n\n{body}" for heading, body in sections.items() if body]
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    @property
    def _base_is_on_hub(self) -> bool:
        return _is_on_hub(self.policy.source.name)

    @property
    def _base(self) -> str:
        name = self.policy.source.name
        return name if self._base_is_on_hub else public(folder_name(name))

    def _metadata(self) -> dict[str, Any]:
        objective = self.history.settings.get("module", "").removesuffix("Module")
        loss = self.history.settings.get("loss", "")
        names = (objective, loss if loss in _METHOD_LOSSES else "", type(self.policy.tuning).__name__)
        methods = [name.lower() for name in names if name not in ("", "Full")]
        has_hub_base = self._base_is_on_hub and not self.policy.source.random_init
        return {
            "library_name": "transformers" if self.dtype else "peft",
            "pipeline_tag": "text-generation",
            "license": self.options.license,
            "base_model": self._base if has_hub_base else None,
            "base_model_relation": ("finetune" if self.dtype else "adapter") if has_hub_base else None,
            "datasets": self.history.hub_datasets,
            "tags": ["lit-llm", *dict.fromkeys(methods)],
        }

    def _introduction(self) -> str:
        base = _linked(self.policy.source.name)
        start = f"random weights in the shape of {base}" if self.policy.source.random_init else base
        length = f" for {counted(self.history.step, 'step')}" if self.history.step is not None else ""
        teacher = self.history.settings.get("teacher")
        taught = f", by distillation from {_linked(teacher)}" if teacher else ""
        if self.dtype is None:
            files = "This is the adapter alone, for peft."
            if self.policy.source.adapter_digests:
                files += " It contains the earlier stages' adapters, so load no other beside it."
        elif self.options.quantize:
            layers = f"Its linear layers are in {_QUANTIZATIONS[self.options.quantize]}, which needs bitsandbytes"
            files = f"{layers}, and its other weights in {self.dtype}."
        else:
            files = f"Its weights are in {self.dtype}."
        if self.dtype and self.options.merge_into:
            files += " Its adapter was trained on a quantised base; it is merged, and checked, on the unquantised one."
        return f"Trained from {start}{length}{taught}, with lit-llm {version('lit-llm')}. {files}"

    def _usage(self) -> str:
        chat = self.policy.chat
        trust = ", trust_remote_code=True" if self.policy.source.trust_remote_code else ""
        system_prompt = self.history.settings.get("system_prompt")
        system = f'{{"role": "system", "content": {scrub_text(system_prompt)!r}}}, ' if system_prompt else ""
        auto_class = (self.policy.source if self.dtype else bare_base(self.policy.source)).auto_class.__name__
        loading = f"model = {auto_class}.from_pretrained(name{trust})"
        return _USAGE.format(
            auto_class=auto_class,
            peft="" if self.dtype else "from peft import PeftModel\n",
            name=repr(self.options.hub_repo) if self.options.hub_repo else '"."  # this folder',
            trust=trust,
            loading=loading if self.dtype else self._adapter_loading(trust),
            prompt=_CHAT_PROMPT.format(system=system) if chat else _TEXT_PROMPT,
            # An adapter has no generation config of its own.
            stops=f", eos_token_id={chat.stop_token_ids}" if chat and not self.dtype else "",
        )

    @property
    def _base_to_load(self) -> str:
        return self._base if self._base_is_on_hub else Path(self._base).name  # `run/model` would be sought on the hub

    def _adapter_serving(self) -> str:
        if self.served is None:
            return ""
        revision = base_revision(self.policy.source)
        command = self.served.command(self._base_to_load, revision, self.options.hub_repo or ".")
        return "\n\n".join(filter(None, [self.served.warning, command and fenced(command, "sh")]))

    def _serving(self) -> str:
        trust = " --trust-remote-code" if self.policy.source.trust_remote_code else ""
        commands = [f"vllm serve {self.options.hub_repo or '.'}{trust}"]
        if self.options.gguf:
            commands += [
                f"llama-server --jinja -m model-{self.options.gguf}.gguf",
                "ollama create my-model -f Modelfile",
            ]
        return fenced("\n".join(commands), "sh")

    def _adapter_loading(self, trust: str) -> str:
        source = bare_base(self.policy.source)
        revision = f", revision={base_revision(source)!r}" if base_revision(source) else ""
        lines = [f"model = {source.auto_class.__name__}.from_pretrained({self._base_to_load!r}{revision}{trust})"]
        if Path(source.name).is_dir():
            lines[0] += "  # put the base's folder here"
        if source.config_overrides:
            lines.insert(0, "# Give the base the config_overrides that are listed under Settings.")
        rows = self.policy.model.get_input_embeddings().weight.shape[0]
        if rows != source.config.get_text_config().vocab_size:
            lines.append(f"model.resize_token_embeddings({rows})")
        return "\n".join([*lines, "model = PeftModel.from_pretrained(model, name)"])

    def _results(self, has_plot: bool) -> str:
        last = sorted(self.history.last.items(), key=lambda entry: not entry[0].startswith("val/"))
        rows = [
            [tag, f"{value:.4g}", f"{step:,}"]
            for tag, (step, value) in last
            if tag not in ("train/lr", "train/grad_norm")
        ]
        if not rows:
            return ""
        parts = [table(["metric", "last value", "at step"], rows), f"![Loss by step]({PLOT})" if has_plot else ""]
        return "\n\n".join(filter(None, [*parts, f"The curves are in [{METRICS}]({METRICS})."]))

    def _data(self) -> str:
        rows = [
            [part.name, part.split, part.format, f"{part.rows:,}", f"{part.weight:g}"] for part in self.history.data
        ]
        dropped = ", ".join(f"{count:,} ({reason})" for reason, count in self.history.dropped.items())
        parts = [table(["source", "split", "format", "rows", "weight"], rows)] if rows else []
        return "\n\n".join([*parts, f"Dropped rows: {inline(dropped)}."] if dropped else parts)

    def _settings(self) -> dict[str, Any]:
        source = self.policy.source
        names = ("revision", "config_overrides", "special_tokens", "added_tokens")
        model = {name: getattr(source, name) for name in names}
        model["adapters"] = list(map(folder_name, source.adapters))
        changes = {"changed_on_resuming": self.history.changes} if self.history.changes else {}
        tuning = self.policy.tuning.describe()
        if source.init_from:
            tuning["init_args"]["init_from"] = folder_name(source.init_from)
        return self.history.settings | {"tuning": tuning} | model | changes


def _is_on_hub(name: str) -> bool:
    return is_hub_id(name) and not Path(name).exists()


def _linked(model: str) -> str:
    """A link to a hub model, or a folder's name."""
    return f"[{inline(model)}](https://huggingface.co/{model})" if _is_on_hub(model) else inline(folder_name(model))


def _findings(verification: Verification | None) -> str:
    if verification is None:
        return "Not compared with the trained model."
    paragraphs = [verification.summary]
    if verification.warning:
        paragraphs.append(f"Warning: {verification.warning}")
    if verification.error:
        paragraphs.append(f"**This is not the trained model:** {inline(verification.error)}")
    return "\n\n".join(paragraphs)


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(public(values), sort_keys=False, allow_unicode=True, width=100)


def _write_metrics(curves: dict[str, Curve], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["metric", "step", "value"])
        for tag, curve in curves.items():
            writer.writerows([tag, *point] for point in zip(curve.steps, curve.means, strict=True))
