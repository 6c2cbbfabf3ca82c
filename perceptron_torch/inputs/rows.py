"""Feature rows, dense or sparse CSR, behind the same few operations."""

import math
import warnings
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

SLAB_BYTES = 32 << 20
"""Whatever has to be copied or converted is taken in pieces of about this size."""


def as_rows(x: Any) -> Tensor:
    """A tensor, NumPy array or SciPy sparse matrix as a tensor, sharing memory where it can."""
    if isinstance(x, Tensor):
        x = x.detach() if x.requires_grad else x
        if x.layout == torch.strided:
            return x
        with _quiet_torch():
            return x.to_sparse_csr()
    if hasattr(x, "tocsr"):
        x = x.tocsr()
        return csr(as_rows(x.indptr), as_rows(x.indices), as_rows(x.data), x.shape)
    given = np.asarray(x)
    if not given.dtype.isnative or any(s < 0 or s % given.itemsize for s in given.strides):
        given = given.astype(given.dtype.newbyteorder("="), order="C")
    if given.flags.writeable:
        return torch.from_numpy(given)
    with _quiet_torch():
        return torch.from_numpy(given)


def as_matrix(given: Any, features: int) -> tuple[Tensor, tuple[int, ...]]:
    """Rows (..., features) as (rows, features) that a kernel can read, and their leading shape."""
    x = as_rows(given)
    if x.shape[-1:] != (features,):
        raise ValueError(f"expected rows of {features} features, got shape {tuple(x.shape)}")
    if x.is_complex():
        raise ValueError(f"features must be real numbers, not {x.dtype}")
    if x.is_sparse_csr:
        require_valid_sparse(x)
    return x if x.dim() == 2 else x.reshape(-1, features), tuple(x.shape[:-1])


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    with _quiet_torch():
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


@contextmanager
def _quiet_torch() -> Iterator[None]:
    """Rows are only ever read, and none of these warnings leaves the user anything to do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # See `require_valid_sparse`.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        yield


def empty_like_weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Training needs float32 at least, whatever the layer has."""
    return torch.empty(0, dtype=torch.promote_types(dtype, torch.float32), device=device)


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def row_bytes(x: Tensor, device: torch.device | None = None) -> int:
    """The mean size of a row once it is float32 or wider, and `send` has put it on `device`."""
    width = max(4, x.element_size())
    if x.is_sparse_csr and (device is None or has_float64(device)):
        return 4 + len(x.values()) * (width + 8) // max(1, x.shape[0])
    return max(1, x.shape[1]) * width


def cached_budget(bytes_each: int) -> int:
    """A slab size that stays in the cache, yet has rows enough for a fast matrix product."""
    return min(SLAB_BYTES, max(2 << 20, 512 * bytes_each))


def slabs(count: int, bytes_each: int, budget: int = SLAB_BYTES) -> Iterator[slice]:
    size = max(1, budget // bytes_each)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def take(x: Tensor, index: Tensor | slice) -> Tensor:
    """`x[index]`, which torch does not offer for sparse rows."""
    if not x.is_sparse_csr:
        return x[index] if isinstance(index, slice) else x.index_select(0, index.to(x.device))
    if isinstance(index, slice):
        return _rows_between(x, *index.indices(x.shape[0])[:2], x.crow_indices())
    index = index.to(x.device)
    first = x.crow_indices()[index].long()
    lengths = x.crow_indices()[index + 1] - first
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    places = torch.repeat_interleave(first - starts[:-1], lengths)
    places += torch.arange(len(places), device=x.device)
    # Indices of the same type as before spare the kernel a second compilation.
    starts = starts.to(x.crow_indices().dtype) if len(places) < 2**31 else starts
    columns = x.col_indices().index_select(0, places).to(starts.dtype)
    return csr(starts, columns, x.values().index_select(0, places), (len(index), x.shape[1]))


def with_stored_columns(x: Tensor, is_wanted: Tensor) -> Tensor:
    """CSR rows on the CPU, with an entry in every row for the wanted columns, even if it is 0."""
    wanted = np.flatnonzero(is_wanted.numpy())
    if len(wanted) == 0:
        return x
    from scipy import sparse

    count, values = x.shape[0], x.values().to(torch.promote_types(x.dtype, torch.float32)).numpy()
    given = sparse.csr_array((values, x.col_indices().numpy(), x.crow_indices().numpy()), x.shape)
    # SciPy drops a sum that is 0, so the added entries are imaginary until they are in place.
    marks = np.full(count * len(wanted), 1j, np.complex64)
    starts = np.arange(count + 1) * len(wanted)
    total = given + sparse.csr_array((marks, np.tile(wanted, count), starts), x.shape)
    total.data = total.data.real.copy()
    return as_rows(total)


def split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """`x.split(sizes)`, for sparse rows too."""
    if not x.is_sparse_csr:
        return x.split(sizes)
    starts = x.crow_indices().tolist()  # One wait for the device, and not two for each part.
    return [_rows_between(x, *ends, starts) for ends in pairwise(accumulate(sizes, initial=0))]


def _rows_between(x: Tensor, start: int, stop: int, starts: Any) -> Tensor:
    if stop - start == x.shape[0]:
        return x
    entries = slice(int(starts[start]), int(starts[stop]))
    own_starts = x.crow_indices()[start : stop + 1] - entries.start
    return csr(
        own_starts, x.col_indices()[entries], x.values()[entries], (stop - start, x.shape[1])
    )


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts)`, for sparse rows too."""
    if not all(part.is_sparse_csr for part in parts):
        return torch.cat([part.to_dense() for part in parts])
    lengths = torch.cat([part.crow_indices().diff() for part in parts])
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    places = torch.cat([part.col_indices() for part in parts]).long()
    values = torch.cat([part.values() for part in parts])
    return csr(starts, places, values, (len(lengths), parts[0].shape[1]))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From pinned memory a GPU fetches it while the host goes on."""
    if tensor.device == device:
        return tensor
    if not has_float64(device):  # Such a device, as MPS is, has no CSR tensors either.
        tensor = (tensor.float() if tensor.dtype == torch.float64 else tensor).to_dense()
    is_slab = not tensor.is_sparse_csr and tensor.numel() * tensor.element_size() <= SLAB_BYTES
    if device.type == "cuda" and tensor.is_cpu and is_slab:  # Pinned memory is never given back.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def converted(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor.to(like)`, narrowed first and widened last, so that fewer bytes travel."""
    tensor = tensor.to(like.dtype) if tensor.dtype == torch.float64 else tensor
    return send(tensor, like.device).to(like.dtype)


def joined(parts: Iterable[Tensor]) -> Tensor:
    """Many small int64 results as one. Kept apart, they would pin the freed slabs between them."""
    whole = array("q")
    for part in parts:
        whole.frombytes(part.numpy().tobytes())
    return torch.from_numpy(np.asarray(whole))


def class_sums(x: Tensor, labels: Tensor, classes: int, weights: Tensor | None = None) -> Tensor:
    """The sum of each class's rows, (classes, features), in float32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    sums = torch.zeros(classes, x.shape[1], dtype=dtype, device=x.device)
    weights = sums.new_ones(len(labels)) if weights is None else weights.to(sums)
    if x.is_sparse_csr:
        owners = torch.repeat_interleave(x.crow_indices().diff())
        values = x.values() * weights[owners]
        return sums.index_put_((labels[owners], x.col_indices()), values, accumulate=True)
    for part in slabs(len(x), row_bytes(x)):
        sums += torch.zeros_like(sums).index_add_(0, labels[part], x[part] * weights[part, None])
    return sums


def squared_lengths(x: Tensor) -> Tensor:
    """‖x‖² of each row."""
    if not x.is_sparse_csr:
        return torch.linalg.vector_norm(x, dim=1).square_()
    owners = torch.repeat_interleave(x.crow_indices().diff())
    return x.values().new_zeros(x.shape[0]).index_add_(0, owners, x.values().square())


def is_finite(values: Tensor) -> bool:
    """A sum that overflows gives a false alarm. NumPy leaves no threads spinning, as torch does."""
    if values.is_cpu and values.numel() < 1 << 22 and values.element_size() >= 4:
        return bool(np.isfinite(values.detach().numpy()).all())
    return math.isfinite(values.sum())


def require_finite(
    x: Tensor, what: str = "feature", first_row: int = 0, among: Tensor | None = None
) -> None:
    """Raise an error that names the first NaN or infinity in the rows (..., features).

    `among` are the numbers of the rows to look at, if not all.
    """
    values = x.values() if x.is_sparse_csr else x
    if not values.is_floating_point() or is_finite(values):
        return
    values = values.reshape(-1, 1 if x.is_sparse_csr else x.shape[-1])
    counts = torch.full(x.shape[:-1], among is None, device=x.device).flatten()
    if among is not None:
        counts[among.to(x.device)] = True
    if x.is_sparse_csr:
        counts = counts.repeat_interleave(x.crow_indices().diff())
    for part in slabs(len(values), row_bytes(values)):
        bad = values[part].isfinite().logical_not_() & counts[part, None]
        if bad.any():
            row, column = divmod(int(bad.flatten().byte().argmax()), values.shape[1])
            row += part.start
            kind = "NaN" if values[row, column].isnan() else "infinity"
            if x.is_sparse_csr:
                column = int(x.col_indices()[row])
                row = int((x.crow_indices() <= row).sum()) - 1
            raise ValueError(
                f"row {first_row + row} contains {kind} in {what} {column} (counting from 0)"
            )


def require_valid_sparse(x: Tensor) -> None:
    """The kernels follow these indices without bounds checks."""
    starts, columns = x.crow_indices().cpu().numpy(), x.col_indices()
    ends_fit = len(starts) == x.shape[0] + 1 and starts[0] >= 0
    ends_fit = ends_fit and starts[-1] <= len(columns) == len(x.values())
    if not (ends_fit and (starts[1:] >= starts[:-1]).all() and all_within(columns, x.shape[1])):
        raise ValueError(f"the sparse rows' indices do not fit their shape {tuple(x.shape)}")


def all_within(indices: Tensor, count: int) -> bool:
    if indices.numel() == 0:
        return True
    if indices.is_cpu:  # One pass: read as unsigned, a negative index is a huge one.
        return int(indices.numpy().view(f"u{indices.element_size()}").max()) < count
    lowest, highest = torch.aminmax(indices)
    return int(lowest) >= 0 and int(highest) < count


def fits_on(x: Tensor, device: torch.device) -> bool:
    """Whether to keep rows on `device`. Those that do not fit are streamed to it."""
    if x.device == device:
        return True
    size = x.shape[0] * row_bytes(x) if x.is_sparse_csr else x.numel() * x.element_size()
    if device.type == "mps" and not x.is_sparse_csr:
        return size < 0.6 * (
            torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        )
    if device.type != "cuda":
        return device.type == "cpu" or not x.is_sparse_csr
    free, _ = torch.cuda.mem_get_info(device)
    # The driver counts as taken what torch has cached, though torch can use it again.
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size < 0.6 * free
