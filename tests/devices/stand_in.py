"""A device that is not the CPU, for machines without a GPU: torch's `privateuse1`, with Python for its kernels.

Its tensors are of the plain type `torch.Tensor`, as a GPU's are, and not of a wrapper subclass, which DP-SGD would take
for a user's own type. Each one's storage holds a CPU storage, on which the CPU's kernels do the work.
A process cannot take `install` back, so only a process that was started for the purpose may call it.
"""

import functools
import threading
import traceback
import types
from dataclasses import dataclass, field

import lightning as L
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves

NAME = "standin"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_ONLY_METADATA = {
    "set_",
    "is_set_to",
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
}
_LEFT_TO_TORCH = {"is_pinned", "_pin_memory", "record_stream", "_has_same_storage_numel"}
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The CUDA kernels of these read a value back, although torch does not tag them as depending on the data.
_READS_BACK = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "histc"}
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class State:
    float64: bool = True
    tf32: bool = False
    """Round a convolution's factors to fewer bits where torch's settings let cuDNN do so. As if each size of batch had
    a kernel of its own, even sizes are rounded and odd ones are not."""
    is_initialized: bool = False
    waits: list = field(default_factory=list)
    """For each time that the host waited for the device, the operator and the line that called it."""
    under_way: list = field(default_factory=list)
    """Copies to the host that did not wait, and whose values are not there yet."""
    running: threading.Event = field(default_factory=threading.Event)
    """It is cleared while the device is stuck behind a collective."""
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(67280421310721))


state = State()


def on_host(tensor):
    """The CPU tensor that shares a stand-in tensor's memory."""
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _holding(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return storage


def _point(tensor, at):
    storage = _holding(at.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, at.storage_offset(), at.shape, at.stride()
    )
    return tensor


def _require_float64():
    if not state.float64:
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64 dtype, as this device does not support float64.")


def _on_device(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_on_device, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64:
        _require_float64()
    return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _arrive():
    while state.under_way:
        target, values = state.under_way.pop()
        target.data.copy_(values)


def wait(reason):
    callers = (frame for frame, _ in traceback.walk_stack(None) if "/torch/" not in frame.f_code.co_filename)
    caller = next((frame for frame in callers if frame.f_code.co_filename != __file__), None)
    state.waits.append(f"{reason} at {caller.f_code.co_filename}:{caller.f_lineno}" if caller else reason)
    state.running.wait()
    _arrive()


def _copy(target, source, non_blocking=False):
    source = source if isinstance(source, torch.Tensor) else torch.tensor(source)
    if target.dtype == torch.float64 and not source.is_cpu:
        _require_float64()  # The device converts, also on the way to the host.
    into, values = (tensor if tensor.is_cpu else on_host(tensor) for tensor in (target, source))
    into.copy_(values)
    if target.is_cpu != source.is_cpu and target.numel() and not non_blocking:
        wait("a copy to the host" if target.is_cpu else "a copy from the host")
    elif target.is_cpu:
        state.under_way.append((target, target.clone()))
        target.fill_(torch.nan if target.is_floating_point() else 1)
    return target


def _to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **options):
    return _copy(torch.empty_like(source, device=device or source.device, **options), source, non_blocking)


def _foreach_copy(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        _copy(target, source, non_blocking)


def _tf32(tensor):
    if tensor.dtype == torch.bfloat16:
        return (tensor.contiguous().view(torch.int16) & -2).view(torch.bfloat16)
    return (tensor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def _waits_in(op, name, args, kwargs):
    if name in _INDEXING:  # A mask gives a shape that depends on the data, and indices on the host are copied.
        indices = [index for index in args[1] if index is not None]
        fills = name != "index" and len(indices) == 1 and torch.as_tensor(args[2]).numel() == 1
        return any(index.is_cpu or (index.dtype == torch.bool and not fills) for index in indices)
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return name in _READS_BACK or not _DEPENDS_ON_DATA.isdisjoint(op.tags)


def _moved(value, op, given, may_be_on_host=False):
    """The argument for the CPU's kernel. `given` remembers the stand-in tensor behind each of the CPU's."""
    if isinstance(value, list | tuple):
        return [_moved(item, op, given, op.overloadpacket.__name__ in _INDEXING) for item in value]
    if isinstance(value, torch.device):
        return _CPU
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cpu:
        host = on_host(value)
        given[id(host)] = value, host
        return host
    if value.ndim and not may_be_on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME} and cpu.")
    return value


def _run(op, name, written, is_random, *args, **kwargs):
    state.is_initialized, given = True, {}
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")
    targets = tree_leaves([args[place] for place in written if place < len(args)])
    if any(torch.is_tensor(target) and target.is_cpu for target in targets):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} writes to the cpu.")
    host_args = [_moved(value, op, given) for value in args]
    host_kwargs = {key: _moved(value, op, given) for key, value in kwargs.items()}
    if _waits_in(op, name, args, kwargs):
        wait(name)
    may_round = state.tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    if name == "convolution" and may_round and len(args[0]) % 2 == 0:
        host_args[:2] = map(_tf32, host_args[:2])
    if is_random:
        of_the_cpu = torch.get_rng_state()
        torch.set_rng_state(state.generator.get_state())
    if name.startswith(("bitwise", "__", "remainder")):
        # torch unwraps a number for Python, and only another overload takes it.
        op = op.overloadpacket
    try:
        result = op(*host_args, **host_kwargs)
    finally:
        if is_random:
            state.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(of_the_cpu)
    for tensor, host in given.values() if written else ():
        if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):  # An `out` was resized.
            _point(tensor, host)
    if isinstance(result, tuple):
        return tuple(given[id(item)][0] if id(item) in given else _on_device(item) for item in result)
    return given[id(result)][0] if id(result) in given else _on_device(result)


def _kernels():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or name in _LEFT_TO_TORCH or has(full_name, "CompositeImplicitAutograd"):
            continue
        if not (has(full_name, "CPU") or name in _COPIES or name.startswith(("convolution", "_foreach"))):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if name in _ONLY_METADATA:
            yield op, functools.partial(op.redispatch, _CPU_KERNEL)
        elif name in _COPIES:
            if not overload:
                yield op, {"copy_": _copy, "_to_copy": _to_copy, "_foreach_copy_": _foreach_copy}[name]
        else:
            written = [place for place, argument in enumerate(op._schema.arguments) if argument.is_write]
            yield op, functools.partial(_run, op, name, written, torch.Tag.nondeterministic_seeded in op.tags)


class Event:
    """The device does its work at once, so it has passed an event unless it was stuck before it."""

    def record(self):
        self._is_stuck = not state.running.is_set()

    def query(self):
        if self._is_stuck and not state.running.is_set():
            return False
        _arrive()
        return True

    def synchronize(self):
        wait("an event")


def _module():
    """What `torch.cuda` is to a GPU. Like that, it counts as initialised only from the first tensor on."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Event=Event,
        default_generators=(state.generator,),
        is_available=lambda: True,
        is_initialized=lambda: state.is_initialized,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: wait("synchronize"),
        manual_seed=state.generator.manual_seed,
        manual_seed_all=state.generator.manual_seed,
        get_rng_state=lambda device=None: state.generator.get_state(),
        set_rng_state=lambda new, device=None: state.generator.set_state(new),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


class Accelerator(L.pytorch.accelerators.Accelerator):
    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME


def install(*, float64=True):
    state.float64 = float64
    state.running.set()
    backend_registration._setup_privateuseone_for_python_backend(NAME, _module())
    state.library = torch.library.Library("aten", "IMPL")
    for op, kernel in _kernels():
        state.library.impl(op, kernel, "PrivateUse1")
    # `copy.deepcopy` clones storages, for which torch would ask an allocator that Python cannot supply.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda own: _holding(clone(own.memory)) if hasattr(own, "memory") else clone(own)
    return torch.device(NAME, 0)
