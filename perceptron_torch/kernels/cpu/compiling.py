"""Numba compilation, cached on disk where a folder is writable."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba only notices edits to a function's own file, so the helpers' text goes into its name.
_HERE = Path(__file__).parent
_SOURCES = b"".join(map(Path.read_bytes, [*sorted(_HERE.glob("*.py")), _HERE.parent / "update.py"]))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# No kernel allocates, so reference counting on its arrays would only cost time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def compiled(function: Callable[..., Any]) -> Any:
    """An entry point that releases the GIL."""
    function.__qualname__ += f"_{_DIGEST}"
    options = {"nogil": True, "no_cfunc_wrapper": True, **OPTIONS}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # A read-only install, and no writable home either.
        return numba.njit(**options)(function)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    return numba.njit(forceinline=True, **options)(function)
