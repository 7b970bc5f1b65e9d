"""A torch.distributed back end for the stand-in device, with NCCL's rules. Gloo carries its messages.

It refuses tensors on the CPU and ignores tags. Once `cut_links` was called it fails as NCCL does: calls return at once,
the device is stuck until the group is aborted, and at the group's timeout the process is ended.
"""

import os
import threading
import types

import torch
import torch.distributed as dist
from devices import stand_in
from torch._C._distributed_c10d import ErrorType

NAME = "standinccl"
_link = types.SimpleNamespace(is_cut=False, error=ErrorType.SUCCESS)


def cut_links(*, noticed=False):
    """With `noticed`, the back end also reports an error, as NCCL does when a peer's process has ended."""
    _link.is_cut, _link.error = True, ErrorType.COMM_ERROR if noticed else ErrorType.SUCCESS


class _Work(dist.Work):
    def __init__(self, finish):
        super().__init__()
        self._finish = finish

    def wait(self, timeout=None):
        self._finish()
        return True


class _Group(dist.ProcessGroup):
    _device_types = property(lambda self: [torch.device(stand_in.NAME)])

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._timeout = dist.ProcessGroupGloo(store, rank, size, timeout), timeout
        self._is_aborted = False

    def _start(self, tensors, start):
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        if self._is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        return _Work(self._get_stuck if _link.is_cut else start(list(map(stand_in.on_host, tensors))).wait)

    def _get_stuck(self):
        def end_the_process():
            if not stand_in.state.running.wait(self._timeout.total_seconds()):
                os._exit(134)

        if not self._is_aborted:
            stand_in.state.running.clear()
            threading.Thread(target=end_the_process, daemon=True).start()

    def send(self, tensors, peer, tag):
        return self._start(tensors, lambda own: self._gloo.send(own, peer, 0))

    def recv(self, tensors, peer, tag):
        return self._start(tensors, lambda own: self._gloo.recv(own, peer, 0))

    def allreduce(self, tensors, opts):
        if opts.reduceOp == dist.ReduceOp.AVG and not tensors[0].is_floating_point():  # Gloo cannot, and NCCL can.
            summed = self.allreduce(tensors, dist.AllreduceOptions())
            return _Work(lambda: (summed.wait(), tensors[0].floor_divide_(self.size())))
        return self._start(tensors, lambda own: self._gloo.allreduce(own, opts))

    def broadcast(self, tensors, opts):
        return self._start(tensors, lambda own: self._gloo.broadcast(own, opts))

    def allgather(self, outputs, tensors, opts=None):
        return self._start([*outputs[0], *tensors], lambda own: self._gloo.allgather([own[:-1]], own[-1:]))

    def barrier(self, opts=None):
        return self._start([], lambda _: self._gloo.barrier())

    def set_timeout(self, timeout):
        self._timeout = timeout

    def abort(self):
        self._is_aborted = True
        stand_in.state.running.set()

    def _get_backend(self, device):
        return types.SimpleNamespace(get_error=lambda: _link.error, supports_splitting=False)

    def getBackendName(self):
        return NAME


def install():
    dist.Backend.register_backend(NAME, _Group, devices=[stand_in.NAME])
    dist.Backend.backend_capability["gloo"].append(stand_in.NAME)  # Gloo is also registered for CUDA.


def let_gloo_reduce_the_stand_in_s_tensors():
    """Gloo does that for CUDA's tensors, though it cannot send them from one rank to another."""

    def through_the_host(collective):
        return lambda own, *args, **kwargs: collective(own if own.is_cpu else stand_in.on_host(own), *args, **kwargs)

    dist.all_reduce, dist.broadcast = through_the_host(dist.all_reduce), through_the_host(dist.broadcast)
