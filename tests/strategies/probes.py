"""What the ranks of some tests run. Each asserts on every rank."""

import gc
import weakref

import lightning as L
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor

import lit_llm
from lit_llm import DPOModule, PreferenceData, Rotation, SFTData, SFTModule
from tests.running import trainer


def held(model):
    """The numbers of a model's weights that this rank has now."""
    return sum(
        one.to_local().numel() if isinstance(one, DTensor) else one.numel() or getattr(one, "ds_tensor", one).numel()
        for one in model.parameters()
    )


def never_whole(name, folder):
    strategy, most = lit_llm.FSDP() if name == "FSDP" else lit_llm.ZeRO(3), []
    module, data = DPOModule(folder), PreferenceData("pairs.jsonl", global_batch_size=4, holdout=2)

    class Look(L.Callback):
        def on_fit_start(self, trainer, module):
            for layer in module.model.model.layers:
                layer.mlp.down_proj.register_forward_pre_hook(lambda *_: most.append(held(module.model)))

    stock = trainer(devices=2, strategy=strategy, callbacks=[Look()])
    stock.fit(module, datamodule=data)
    (again,) = stock.validate(module, datamodule=data, verbose=False)
    module.export("exported")

    assert max(most) < 0.7 * module.policy.counts.total
    assert not stock.is_global_zero or again["val/loss"] == stock.logger["val/loss"][0]


def reduces_once(folder, rotating):
    reduced, hooked = [], []

    def count(_, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(torch.distributed.group.WORLD, bucket)

    class Count(L.Callback):
        def on_before_backward(self, trainer, *_):
            if not hooked or hooked[-1] is not trainer.strategy.model:
                trainer.strategy.model.register_comm_hook(None, count)
                hooked.append(trainer.strategy.model)

        def on_train_batch_end(self, trainer, module, *_):
            assert sum(reduced) == sum(one.numel() for one in module.parameters() if one.requires_grad)
            assert sum(reduced) <= 9000 or not rotating
            reduced.clear()

    module = SFTModule(folder, tuning=Rotation(9000, 1) if rotating else None)
    data = SFTData("chats.jsonl", global_batch_size=5, micro_batch_tokens=1)
    trainer(devices=2, strategy="ddp", max_epochs=2, callbacks=[Count()]).fit(module, datamodule=data)


def exchanges_without_collecting(folder):
    """Each old DDP is freed with its buckets, although the garbage collector never runs."""
    wrappers = weakref.WeakSet()
    collections = []

    class Look(L.Callback):
        def on_train_start(self, *_):
            gc.disable()
            gc.callbacks.append(lambda phase, _: collections.append(phase))

        def on_train_batch_end(self, trainer, *_):
            wrappers.add(trainer.strategy.model)
            assert len(wrappers) == 1
            assert not collections

    module = SFTModule(folder, tuning=Rotation(8000))
    data = SFTData("chats.jsonl", global_batch_size=2)
    trainer(devices=2, strategy="ddp", precision="bf16-mixed", callbacks=[Look()]).fit(module, datamodule=data)
    assert module.policy.active.metrics()["rotation/coverage"] == 1


def holds_one_gradient(folder, precision, strategy):
    """Each micro-batch adds its gradients into DDP's buckets: from the first step on, and after a validation."""
    buckets, during_backward = set(), set()

    def note_bucket(_, bucket):
        buckets.add(bucket.buffer().untyped_storage().data_ptr())
        return allreduce_hook(torch.distributed.group.WORLD, bucket)

    class Look(L.Callback):
        def on_fit_start(self, trainer, module):
            self.steps = 0

        def on_train_start(self, trainer, module):
            trainer.strategy.model.register_comm_hook(None, note_bucket)

        def on_after_backward(self, trainer, module):
            during_backward.update(one.grad.untyped_storage().data_ptr() for one in module.parameters())

        def on_train_batch_end(self, trainer, module, *_):
            assert during_backward == buckets
            during_backward.clear()
            buckets.clear()
            self.steps += 1

    module, look = SFTModule(folder), Look()
    data = SFTData("chats.jsonl", global_batch_size=4, micro_batch_tokens=1, holdout=2)
    trainer(devices=2, strategy=strategy, precision=precision, max_epochs=2, callbacks=[look]).fit(
        module, datamodule=data
    )
    assert look.steps > 2
    assert all(one.grad is None for one in module.parameters())


def holds_a_share(kind, folder):
    module = SFTModule(folder)
    trainer(devices=2, strategy=lit_llm.ModelParallel(**{kind: 2})).fit(module, datamodule=SFTData("chats.jsonl"))

    sizes = {name: one.numel() for name, one in load_file(f"{folder}/model.safetensors").items()}
    divided = {
        "tensor": lambda name: "norm" not in name and "mlp.gate." not in name,
        "expert": lambda name: ".experts." in name,
        "context": lambda name: True,
        "pipeline": lambda name: ".layers." in name,
    }[kind]
    assert held(module.model) == sum(size // 2 if divided(name) else size for name, size in sizes.items())
