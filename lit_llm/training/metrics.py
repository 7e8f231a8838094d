"""The names and values of what training and evaluation log."""

from collections.abc import Callable

from torch import Tensor

from lit_llm.data.source import tag_of
from lit_llm.training.loss_normalization import Totals

Summarize = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def evaluation_metrics(prefix: str, by_source: dict[str, Totals], summarize: Summarize) -> dict[str, Tensor]:
    """One mean over the whole split for each metric, and with several sources the loss of each."""
    means = summarize(sum(by_source.values(), Totals()).means())
    metrics = {f"{prefix}/{name}": mean for name, mean in means.items()}
    if len(by_source) > 1:
        for source, totals in by_source.items():
            metrics[f"{prefix}/loss/{tag_of(source)}"] = totals.means()["loss"]
    return metrics


def expert_load_metrics(load: Tensor) -> dict[str, Tensor]:
    """`load` [layers, experts] counts tokens. An expert with an even share has the load 1."""
    relative = load / load.mean(1, keepdim=True)
    return {"experts/most_load": relative.amax(1).mean(), "experts/least_load": relative.amin(1).mean()}
