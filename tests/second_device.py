"""A simulated accelerator, which finds mix-ups of host and device without a GPU.

Importing this module makes "sim" a torch device. Its tensors are ordinary tensors whose memory is
on the host, and each operation runs the CPU's kernel. As on CUDA they refuse `.numpy()` and
operations with CPU tensors; as on MPS, there are no sparse ones. Autocast casts nothing.

torch cannot forget a device, and takes this one for the machine's accelerator. So import this only
in a process of its own, as `test_second_device.py` does.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Number

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "sim"


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.sim`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = torch.device(NAME, 0)
torch.autograd.set_multithreading_enabled(False)  # A device's own thread would outlive Python.
# Otherwise `module.to` would make new parameters, which it does not for CUDA or MPS.
torch.__future__.set_swap_module_params_on_conversion(True)


@dataclass
class Recording:
    to_host: list[int] = field(default_factory=list)  # The elements in each copy; 1 for `.item()`.
    to_device: list[int] = field(default_factory=list)
    operations: set = field(default_factory=set)  # Those that needed a kernel.


_recordings = []
_refused_dtypes = []


@contextmanager
def recorded():
    """Record the copies between host and device, and what the device computes."""
    _recordings.append(Recording())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@contextmanager
def without_float64():
    """Refuse to make float64 tensors, as MPS does."""
    _refused_dtypes.append(torch.float64)
    try:
        yield
    finally:
        _refused_dtypes.pop()


# Memory. A device storage points into a host storage, which it keeps alive as its `host`.


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _run_on_cpu(operation, *args, **kwargs):
    return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    return storage


def _layout_of(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _point_at(tensor, host):
    storage = _device_storage(host.untyped_storage())
    _run_on_cpu(aten.set_.source_Storage_storage_offset, tensor, storage, *_layout_of(host))
    return tensor


def _as_device(host):
    if host.dtype in _refused_dtypes:
        raise TypeError(f"the simulated device does not support {host.dtype}")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _as_host(tensor):
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(tensor.untyped_storage().host, *_layout_of(tensor))


def _clone_storage(storage, usual=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. A device written in Python has no allocator to do this."""
    return _device_storage(storage.host.clone()) if storage.device.type == NAME else usual(storage)


def _load_storage(storage, location):
    return _device_storage(storage) if location.startswith(NAME) else None


torch.UntypedStorage.clone = _clone_storage
torch.serialization.register_package(0, lambda storage: None, _load_storage)


# Operations.

_TAKE_HOST_INDICES = aten.index, aten.index_put_, aten._index_put_impl_


def _require_one_device(operation, args, kwargs):
    """CUDA lets a CPU tensor in only as a single number, or as the indices in `x[indices]`."""
    if operation.overloadpacket in _TAKE_HOST_INDICES:
        args = args[:1] + args[2:]
    for value in pytree.tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and not _is_on_device(value) and value.dim() > 0:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operation} found "
                f"{DEVICE} and {value.device}"
            )


def _with_numbers_as_tensors(operation, args):
    """torch hands `x % 2` over with a plain 2, which few operations will take back."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return args
    return [
        torch.tensor(value) if str(wanted.type) == "Tensor" and isinstance(value, Number) else value
        for value, wanted in zip(args, operation._schema.arguments, strict=False)
    ]


def _run(operation, *args, **kwargs):
    _require_one_device(operation, args, kwargs)
    originals = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_on_device(value):
            return value
        host = _as_host(value)
        originals[id(host)] = value, host
        return host

    def to_device(host):
        return originals[id(host)][0] if id(host) in originals else _as_device(host)

    args, kwargs = pytree.tree_map(to_host, (_with_numbers_as_tensors(operation, args), kwargs))
    for recording in _recordings:
        recording.operations.add(operation)
    result = operation(*args, **kwargs)
    for tensor, host in originals.values():
        if _layout_of(tensor) != _layout_of(host):  # The operation resized its output.
            _point_at(tensor, host)
    if isinstance(result, Number):
        for recording in _recordings:
            recording.to_host.append(1)
    return pytree.tree_map_only(torch.Tensor, to_device, result)


def _copy(source, target, non_blocking=False):
    if source.device != target.device:
        for recording in _recordings:
            (recording.to_host if target.is_cpu else recording.to_device).append(source.numel())
    host_source, host_target = (_as_host(t) if _is_on_device(t) else t for t in (source, target))
    host_target.copy_(host_source)
    return target


_fallbacks, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallbacks.fallback(_run, "PrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
for _operation in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
):  # These read no memory, so the CPU's kernels serve as they are.
    _kernels.impl(_operation, partial(_run_on_cpu, _operation), "PrivateUse1")


# Lightning.


class SimulatedAccelerator(Accelerator):
    def setup_device(self, device):
        if device != DEVICE:
            raise ValueError(f"expected {DEVICE}, not {device}")

    def teardown(self):
        """There is nothing to free."""

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE]

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME


# Use both, as in `Trainer(accelerator="sim", strategy="sim")`. Given only an accelerator that it
# does not know, Lightning would train on the CPU.
AcceleratorRegistry.register(NAME, SimulatedAccelerator)
StrategyRegistry.register(NAME, SingleDeviceStrategy, device=DEVICE)
