"""What the fork server does once, so that no process of a test has to."""

import gc
from importlib import import_module

from lit_llm.cli.parsing import CommandLine

for name in (
    *(f"lit_llm.cli.{name}" for name in ("fit", "evaluate", "export")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen3_moe")),
    *("bitsandbytes", "deepspeed", "torch.utils.tensorboard", "torch._dynamo", "tests.strategies.probes"),
):
    import_module(name)
CommandLine("fit", ["--model.pretrained", "any", "--data.sources", "any", "--model.tuning", "LoRA"]).as_given()
gc.freeze()
