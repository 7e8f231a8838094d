"""From an Axolotl config's file to the text of ours, or to an error that names each missing feature."""

from pathlib import Path
from typing import Any

import yaml

from lit_llm import terminal
from lit_llm.axolotl import data, devices, distillation, model, training
from lit_llm.axolotl.conversion import Conversion, Section
from lit_llm.axolotl.keys import MISSING, NOT_NEEDED, settle_the_rest
from lit_llm.axolotl.writing import config_text, lines_of
from lit_llm.errors import UserError, require


def convert_file(path: Path, gpus: int | None = None) -> str:
    """Our config, with comments that account for each key. Each difference from Axolotl's run is also a warning."""
    given = _read(path)
    try:
        conversion = convert(given, gpus)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    refusals = "".join(f"\n  {line}" for line in lines_of(conversion.refused))
    require(not refusals, f"{path} is not converted, since it asks for what lit-llm does not have:{refusals}")
    require(conversion.value_of("data.sources"), f"{path} has no datasets to train on")
    for line in lines_of(conversion.differences):
        terminal.warn(line)
    return config_text(conversion, path.name)


def convert(given: dict[Any, Any], gpus: int | None = None) -> Conversion:
    """A later translation may read the settings of an earlier one, as the optimizer's does the strategy."""
    conversion = Conversion()
    config = Section(given, conversion)
    model.translate_model(config)
    model.translate_objective(config)
    distillation.translate_distillation(config)
    model.translate_tuning(config)
    data.translate_data(config)
    data.translate_step_size(config, devices.data_ranks(config, gpus))
    devices.translate_devices(config)
    training.translate_optimizer(config)
    training.translate_schedule(config)
    training.translate_length(config)
    training.translate_validation(config)
    training.translate_saving(config)
    training.translate_tracking(config)
    settle_the_rest(config, NOT_NEEDED, MISSING)
    return conversion


def _read(path: Path) -> dict[Any, Any]:
    try:
        given = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    is_mapping = isinstance(given, dict)
    require(not (is_mapping and "model" in given and "data" in given), f"{path} is a lit-llm config already")
    require(is_mapping and given.get("base_model"), f"{path} is no Axolotl config for training: it has no base_model")
    return given
