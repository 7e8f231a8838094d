"""The heavy or rare dependencies, which are installed on request."""

from importlib.util import find_spec

from lit_llm.errors import require

# Any other package has an extra and a distribution of its own name.
_EXTRAS = {"bitsandbytes": "quantize", "liger_kernel": "liger", "mamba_ssm": "mamba", "sentencepiece": "gguf"}
_DISTRIBUTIONS = {"fla": "flash-linear-attention"}


def require_package(package: str, purpose: str) -> None:
    """Call this before importing an optional package, so that a missing package gives its install command."""
    require(find_spec(package), f"{purpose} needs {package}, which is not installed. Run {install_command(package)}")


def install_command(package: str) -> str:
    extra = _EXTRAS.get(package, package)
    return f"pip install -e '.[{extra}]' in lit-llm's checkout, or pip install {_DISTRIBUTIONS.get(package, package)}"
