"""A preference loss with its settings, whether it is ours or the user's."""

import inspect
import pkgutil
from collections.abc import Callable

from torch import Tensor

from lit_llm.batch import CHOSEN, REJECTED
from lit_llm.errors import UserError, require
from lit_llm.objectives import losses


class PairLoss:
    """Calls a function with `(margin, beta)`, and by keyword with whichever further values its signature names."""

    def __init__(self, loss: str | Callable[..., Tensor], beta: float, **settings: float) -> None:
        self.function = _function(loss)
        self.beta = beta
        self.settings = settings
        is_ours = self.function in losses.BY_NAME.values()
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        self.name = named.__name__ if is_ours else f"{named.__module__}.{named.__qualname__}"
        self.uses_reference = self.function not in losses.WITHOUT_REFERENCE
        self.own_sft_weight = 1.0 if self.function is losses.orpo else 0.0
        self.method = "ORPO" if self.function is losses.orpo else None  # a name, where the loss is no kind of DPO
        self._named = list(inspect.signature(self.function).parameters)[2:]
        for setting, value in settings.items():
            require(not value or setting in self._named, f"{setting} has no effect on the loss {self.name}")

    def __call__(self, log_probs: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        """The loss [pairs]. The arguments are [pairs, 2]: sums over the chosen side, and over the rejected."""
        ratios = (log_probs - reference) / (tokens if self.function in losses.PER_TOKEN else 1)
        offered = {"log_probs": log_probs, "reference": reference, "tokens": tokens, **self.settings}
        margin = ratios[:, CHOSEN] - ratios[:, REJECTED]
        loss = self.function(margin, self.beta, **{name: offered[name] for name in self._named if name in offered})
        is_per_pair = isinstance(loss, Tensor) and loss.shape == margin.shape
        require(is_per_pair, f"the loss {self.name} must return one value a pair, not their mean or sum")
        return loss


def _function(loss: str | Callable[..., Tensor]) -> Callable[..., Tensor]:
    if not isinstance(loss, str):
        return loss
    advice = "it takes single answers, with --model KTOModule --data FeedbackData"
    require(loss not in ("kto", "apo_zero"), f'the loss "{loss}" is not one of pairs; {advice}')
    try:
        function = losses.BY_NAME.get(loss) or (pkgutil.resolve_name(loss) if "." in loss else None)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f'the loss "{loss}" cannot be imported ({error}); is its folder on PYTHONPATH?') from error
    if not callable(function):
        raise UserError(f'the loss "{loss}" is unknown; use {", ".join(losses.BY_NAME)}, or a function\'s import path')
    return function
