"""Numba compilation, cached on disk where a folder is writable."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

# Numba only notices edits to a function's own file, so the helpers' text goes into its name.
_HERE = Path(__file__).parent
_SHARED = [_HERE.parent / name for name in ("contract.py", "noise.py")]
_SOURCES = b"".join(map(Path.read_bytes, [*sorted(_HERE.glob("*.py")), *_SHARED]))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# No kernel allocates, so reference counting on its arrays would only cost time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def compiled(function: Callable[..., Any], fastmath: bool = False) -> Any:
    """An entry point that releases the GIL. Trouble with the cache only costs a compilation."""
    function.__qualname__ += f"_{_DIGEST}"
    options = {"nogil": True, "no_cfunc_wrapper": True, "fastmath": fastmath, **OPTIONS}
    try:
        current = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # A read-only install, and no writable home either.
        return numba.njit(**options)(function)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except Exception:
            # The kernels raise nothing, so this came before they ran: from a damaged cache file,
            # a full disk, or a fault that the second attempt will report.
            if current.stats.cache_path is None:
                raise
            _clear_cache(Path(current.stats.cache_path), function.__qualname__)
            current = numba.njit(**options)(function)
            return current(*arguments)

    return call


def _clear_cache(folder: Path, name: str) -> None:
    """So that the next process can write a sound one."""
    with suppress(OSError):
        for path in folder.glob(f"*{name}*.nb[ic]"):
            path.unlink()


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    return numba.njit(forceinline=True, **options)(function)
