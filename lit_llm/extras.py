"""The heavy or rare dependencies, which are installed on request."""

from importlib.util import find_spec

from lit_llm.errors import require

_EXTRAS = {"bitsandbytes": "quantize", "liger_kernel": "liger"}  # any other package has an extra of its own name


def require_package(package: str, purpose: str) -> None:
    """Call this before importing an optional package, so that a missing package gives its install command."""
    command = f"pip install -e '.[{_EXTRAS.get(package, package)}]' in lit-llm's checkout, or pip install {package}"
    require(find_spec(package), f"{purpose} needs {package}, which is not installed. Run {command}")
