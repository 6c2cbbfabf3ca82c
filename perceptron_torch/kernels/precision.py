"""Keeps TF32 and autocast, which users turn on for their own models, away from the rule."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Inside, matrix products round no further than their dtype does."""
    with _unrounded_products, ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class _UnroundedProducts:
    """The flags belong to the whole process, so the last thread to leave puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads_inside = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._threads_inside == 0:
                self._switch_rounding_off()
            self._threads_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads_inside -= 1
            if self._threads_inside == 0:
                self._undo.close()

    def _switch_rounding_off(self) -> None:
        backends: Any = torch.backends  # Its stubs leave out `mkldnn.matmul`.
        libraries = [backends.cuda.matmul, backends.mkldnn.matmul]
        if all(library.fp32_precision in ("none", "ieee") for library in libraries):
            return
        for library in libraries:
            self._undo.callback(_restore, library, library.fp32_precision)

        # Products obey `fp32_precision`, but parts of torch raise if the older setting disagrees
        # with it. Reading the older one raises too if the user has already made them disagree.
        with suppress(RuntimeError):
            older_setting = torch.get_float32_matmul_precision()
            self._undo.callback(torch.set_float32_matmul_precision, older_setting)
            torch.set_float32_matmul_precision("highest")
        for library in libraries:
            library.fp32_precision = "ieee"


def _restore(library: Any, precision: str) -> None:
    # A flag set to "none" reads as `torch.backends.fp32_precision`, and should go on following it.
    library.fp32_precision = "none"
    if library.fp32_precision != precision:
        library.fp32_precision = precision


_unrounded_products = _UnroundedProducts()
