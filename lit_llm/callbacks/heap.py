"""Has glibc keep freed memory while a CPU trains.

By default it hands large blocks back to the system, so that every micro-batch pays for all its pages again.
"""

import ctypes
import os
import platform
from typing import Any

import lightning as L

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the numbers of `mallopt`'s settings
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


class KeptHeap(L.Callback):
    _is_keeping = False

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or os.environ.keys() & _VARIABLES
        self._is_keeping = module.device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_tuned
        if self._is_keeping:
            _set({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})

    def on_train_end(self, *_: Any) -> None:
        if self._is_keeping:
            # Any `mallopt` stops glibc adjusting its thresholds, so they are left where it would have taken them.
            _set({_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16})
            ctypes.CDLL(None).malloc_trim(0)
        self._is_keeping = False

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def _set(settings: dict[int, int]) -> None:
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)
