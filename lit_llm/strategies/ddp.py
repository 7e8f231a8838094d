"""Data parallelism with the whole model on every rank."""

from datetime import timedelta

from lightning.pytorch.strategies import DDPStrategy


class DDP(DDPStrategy):
    """Lightning's DDP, which also works as it is, without a second copy of the gradients."""

    def __init__(self, find_unused_parameters: bool = False, timeout_minutes: float = 30) -> None:
        """Every rank holds the whole model, and gradients are reduced once a step.

        Args:
            find_unused_parameters: For a model that leaves some of its trainable weights out of a pass.
            timeout_minutes: How long a rank waits for the others.
        """
        super().__init__(
            timeout=timedelta(minutes=timeout_minutes),
            find_unused_parameters=find_unused_parameters,
            gradient_as_bucket_view=True,
        )
