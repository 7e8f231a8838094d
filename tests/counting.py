"""Counts the bytes of the tensors that code allocates, and of those that it receives from other ranks."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _plain_tensors(tree):
    return [one for one in tree_leaves(tree) if type(one) in (torch.Tensor, torch.nn.Parameter) and one.is_cpu]


class Allocated(TorchDispatchMode):
    """The most bytes that were alive at once in tensors made by operators. Mapped files take none."""

    def __init__(self):
        super().__init__()
        self.alive = 0
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {one.untyped_storage().data_ptr() for one in _plain_tensors((args, kwargs))}
        for storage in (one.untyped_storage() for one in _plain_tensors(result)):
            if storage.data_ptr() not in given and "from_file" not in str(operator) and "set_" not in str(operator):
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, size):
        self.alive -= size


class Received(TorchDispatchMode):
    """The bytes of floats that collectives put out on this rank."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if "c10d" in operator.namespace and not any(word in str(operator) for word in ("wait", "barrier", "wrap")):
            outputs = args[0] if operator.namespace == "c10d" else result
            self.bytes += sum(one.nbytes for one in _plain_tensors(outputs) if one.is_floating_point())
        return result
