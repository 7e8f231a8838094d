"""Short runs to export."""

from dataclasses import dataclass

from transformers import AutoModelForCausalLM

from lit_llm import SFTData, SFTModule
from lit_llm.callbacks.history import History
from lit_llm.checkpoint.history import RunHistory
from tests import plain, tiny
from tests.running import trainer

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}  # 4-bit kernels need multiples of 64


@dataclass
class Run:
    module: SFTModule
    history: RunHistory
    logged: dict

    @property
    def policy(self):
        return self.module.policy


def train(pretrained, sources=None, *, data=None, settings=None, checkpoint=None, **module):
    """Three steps by default, on ten chats."""
    sources = sources or tiny.write("chats.jsonl", tiny.chats(10))
    module, history = SFTModule(pretrained, **{"optimizer": {"lr": 0.01}} | module), History()
    stock = trainer(callbacks=[history], **settings or {})
    stock.fit(module, datamodule=SFTData(sources, **{"global_batch_size": 4} | (data or {})))
    if checkpoint:
        stock.save_checkpoint(checkpoint)
    return Run(module, history.state, stock.logger.points)


def reloaded_logits(folder):
    return plain.logits(AutoModelForCausalLM.from_pretrained(folder)).float()
