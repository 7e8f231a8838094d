"""Runs whole optimizer steps through Lightning's public hooks, with as many forward passes as each one needs."""

import math
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_llm.batch import Batch, Step
from lit_llm.errors import UserError
from lit_llm.seeds import run_seed, seeded
from lit_llm.strategies.backend import Backend, backend_of, with_gradients
from lit_llm.training.loss_normalization import Sums


class SteppingModule(L.LightningModule, ABC):
    """Takes `Step`s from its loaders, and logs each metric as one mean over a whole step or split."""

    @abstractmethod
    def measure(self, batch: Batch) -> Sums:
        """The batch's `loss` and other metrics."""

    def side_losses(self) -> Sums:
        """What the model itself adds to the batch that was just measured."""
        return Sums()

    @abstractmethod
    def patched(self) -> AbstractContextManager:
        """What must hold during `measure` and its backward pass."""

    @abstractmethod
    def rate(self, step: int) -> float:
        """The learning rate of `step`, counted from 1."""

    @property
    def backend(self) -> Backend:
        return backend_of(self.trainer.strategy)

    @property
    def split(self) -> str:
        """The split that the current batch is from."""
        return "train" if self.trainer.training else "test" if self.trainer.testing else "validation"

    def on_train_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it
        self._set_rate(self.rate(self.global_step + 1))

    def on_train_batch_start(self, step: Step, index: int) -> None:
        self._step, self._waiting, self._sums = step, deque(step.micro_batches), Sums()
        self._metrics: dict[str, Any] = {}
        self._unread: Tensor | None = None  # the loss and the gradient's norm, while only the device knows them

    def training_step(self, step: Step, index: int) -> Tensor:
        return self.backend.next_pass(self._waiting, self._loss)

    def _loss(self, batch: Batch) -> Tensor:
        sums = self._weighted(batch)
        self._sums += sums.map(Tensor.detach)
        # Ranks average their gradients, and each one's share of the step must count in full.
        return sums.means(self._step.target_tokens, self._step.examples)["loss"] * self.backend.averaging_ranks

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, one_pass: Callable[[], Any] | None = None) -> None:
        assert one_pass is not None
        number = self.global_step + 1

        def all_passes() -> Any:
            # Dropout's masks depend on the step's number alone, so resuming needs no random state.
            with self.patched(), seeded(run_seed(), "step", number, self.backend.data_rank, device=self.device):
                return self.backend.run_passes(one_pass, len(self._waiting))

        optimizer.step(closure=all_passes)
        optimizer.zero_grad(set_to_none=not self.backend.keeps_gradients)
        if self._unread is not None:
            self._require_finite(number, *self._unread.tolist())
        if self._metrics["train/grad_norm"] is None:
            self._metrics["train/grad_norm"] = norm = self.backend.applied_norm()
            self._require_finite(number, 0.0, norm)
        self._log_at(number, self._metrics)
        self._set_rate(self.rate(number + 1))

    def optimizer_zero_grad(self, epoch: int, index: int, optimizer: Optimizer) -> None:
        """Lightning asks for this before every backward pass; `optimizer_step` does it once a step."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this before training and before each validation, when DDP's bucket views must stay."""
        keeps_gradients = self._trainer is not None and self.backend.keeps_gradients
        super().zero_grad(set_to_none and not keeps_gradients)

    def on_train_end(self) -> None:
        super().zero_grad()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        weights, norm = with_gradients(optimizer), self.backend.gradient_norm(optimizer)
        means = self._over_ranks(self.backend.from_last_stage(self._sums)).means(
            self._step.target_tokens, self._step.examples
        )
        figures = {**means, "grad_norm": norm, "lr": optimizer.param_groups[0]["lr"]}
        self._metrics |= {f"train/{name}": value for name, value in figures.items()}
        loss = means["loss"]
        values = torch.stack([loss, loss if norm is None else norm.to(loss)])
        if self._can_skip_on_device(optimizer, weights):
            # As a gradient scaler would say it. The host need not wait to decide, and learns of it afterwards.
            optimizer.found_inf, self._unread = values.isfinite().all().logical_not().float(), values  # type: ignore[attr-defined]
        else:
            self._require_finite(self.global_step + 1, *values.tolist())
        if norm is None:
            return
        if gradient_clip_val and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(weights, gradient_clip_val)
        elif gradient_clip_val:
            torch.nn.utils.clip_grads_with_norm_(weights, gradient_clip_val, norm)

    def _can_skip_on_device(self, optimizer: Optimizer, weights: list[Tensor]) -> bool:
        is_fused = type(optimizer) in (torch.optim.AdamW, torch.optim.Adam) and optimizer.param_groups[0]["fused"]
        # An optimizer of offloaded weights would read the flag without waiting for its copy to arrive.
        is_here = self.device.type == "cpu" or all(weight.is_cuda for weight in weights)
        return bool(is_fused) and is_here and not self.scales_loss and self.backend.name in ("ddp", "fsdp")

    @property
    def scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_validation_epoch_start(self) -> None:
        self._by_source: dict[str, tuple[Sums, int, int]] = {}

    def validation_step(self, step: Step, index: int) -> None:
        source = step.source or ""
        sums, tokens, examples = self._by_source.get(source, (Sums(), 0, 0))
        with self.patched():
            sums = sum(map(self._weighted, step.micro_batches), sums)
        self._by_source[source] = sums, tokens + step.target_tokens, examples + step.examples

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, prefix: str) -> None:
        parts = {source: (self._over_ranks(part[0]), *part[1:]) for source, part in self._by_source.items()}
        sums, tokens, examples = zip(*parts.values(), strict=True)
        metrics = {
            f"{prefix}/{name}": mean for name, mean in sum(sums, Sums()).means(sum(tokens), sum(examples)).items()
        }
        if len(parts) > 1:
            for source, part in parts.items():
                metrics[f"{prefix}/loss/{_as_tag(source)}"] = part[0].means(*part[1:])["loss"]
        self._log_at(self.global_step, metrics)

    def _log_at(self, step: int, metrics: dict[str, Any]) -> None:
        # Lightning takes `step` for the x axis. Every rank has the same values, so their maximum is that value.
        for name, value in (metrics | {"step": float(step)}).items():
            on_bar = name in ("train/loss", "val/loss")
            self.log(name, value, prog_bar=on_bar, batch_size=1, reduce_fx="max", sync_dist=not self.training)

    def _weighted(self, batch: Batch) -> Sums:
        return (self.measure(batch) + self.side_losses()).map(lambda value: value.float() * (not batch.is_dummy))

    def _over_ranks(self, sums: Sums) -> Sums:
        return sums.reduced(self.backend.summed)

    def _set_rate(self, rate: float) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate

    def _require_finite(self, step: int, loss: float, norm: float) -> None:
        # An fp16 scaler finds its scale by overflowing gradients, and skips those steps by itself.
        if math.isfinite(loss) and (math.isfinite(norm) or self.scales_loss):
            return
        what, value = ("gradient norm", norm) if math.isfinite(loss) else ("loss", loss)
        advice = "Try a lower optimizer.lr" + (", or bf16-mixed precision" if self.scales_loss else "")
        raise UserError(f"the {what} is {value} at step {step}, which was not applied. {advice}.")


def _as_tag(source: str) -> str:
    return re.sub(r"[^\w.-]+", "_", source).strip("_")
