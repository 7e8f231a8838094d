"""Silences what libraries say in a correct run. Their real warnings still show."""

import logging
import re
import warnings

from lit_llm import terminal

_HARMLESS = (
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's use of a torch class that is deprecated
    r"The number of training batches .* is smaller than the logging interval",  # the last step is always logged
    r"Be aware that when using `ckpt_path`, callbacks used",  # validate and test need none of fit's
    r"FSDP2-wrapped module \(FSDP\w+For\w+\) returned a view",  # the whole model's logits, which nothing changes
)

# By logger. transformers imports torchao wherever it is installed, and saving a model imports DeepSpeed.
_HARMLESS_ON_IMPORT = {
    "torchao": r"Failed to load .*\.so",  # its CUDA kernels, beside a torch that has no CUDA
    "torch.utils._pytree": r".* is an Enum subclass",  # torchao's use of a torch function that is deprecated
    "DeepSpeed": r"Setting accelerator to CPU",
    "bitsandbytes.backends.cpu.ops": r"Failed to load CPU gemm_4bit",  # a kernel that we never call
    "kernels._internals.hf_hub": r"Skipping publisher trust check for .*quantization-bitsandbytes",  # the same one
}


def _drop(logger: str, message: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: not re.match(message, record.getMessage()))


# This cannot wait for `quiet_libraries`, which is called once the imports are over.
for _logger, _message in _HARMLESS_ON_IMPORT.items():
    _drop(_logger, _message)


def quiet_libraries() -> None:
    import datasets  # here, so that this module can be imported before all that is slow
    import transformers

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.model_summary"):  # they speak only when the config asks for them
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    # What matters in its loading report and its remarks on long sequences, we say ourselves.
    transformers.logging.set_verbosity_error()
    # Downloads keep their bars in a terminal; the bars for loading and writing weights go.
    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    if not terminal.err.is_terminal:
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)
