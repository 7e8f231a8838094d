"""KTO's warnings about its rows, such as that one label would outweigh the other."""

from lit_llm import terminal
from lit_llm.data.prepared import Prepared

_MOST_IMBALANCE = 1.5  # between the labels' total weights


def warn_of_imbalance(desirable_weight: float, undesirable_weight: float, prepared: Prepared) -> None:
    good, bad = prepared.splits["train"].label_counts()
    if not good and not bad:
        return
    if not good or not bad:
        label = "good" if good else "bad"
        advice = "add bad answers, or train with SFTModule" if good else "add good answers"
        terminal.warn(f"every training row is labelled {label}, and KTO learns from the contrast of both; {advice}")
        return
    ratio = (good * desirable_weight) / (bad * undesirable_weight)
    if 1 / _MOST_IMBALANCE <= ratio <= _MOST_IMBALANCE:
        return
    heavier = "good" if ratio > 1 else "bad"
    terminal.warn(
        f"the labels are out of balance: an epoch has {good:,} good and {bad:,} bad examples, so the {heavier} ones "
        f"weigh {max(ratio, 1 / ratio):.3g} times as much as the others. To even that out, set "
        f"model.desirable_weight to {max(bad / good, 1):.4g} and model.undesirable_weight to {max(good / bad, 1):.4g}"
    )


def warn_of_one_held_out_label(prepared: Prepared) -> None:
    for name in ("validation", "test"):
        good, bad = prepared.splits[name].label_counts()
        if bool(good) != bool(bad):
            terminal.warn(
                f"every {name} row is labelled {'good' if good else 'bad'}, so its metrics cannot show whether the "
                "model tells good answers from bad ones; hold out rows of both labels"
            )


def warn_of_lone_rows(prepared: Prepared) -> None:
    for name, split in prepared.splits.items():
        if len(split) == 1:
            terminal.warn(f"KTO's baseline needs another row's answer, and the {name} split has one row, so it is 0")
