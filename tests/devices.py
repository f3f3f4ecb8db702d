"""What a GPU does to autograd, played by the CPU, so that it is tested on machines without one."""

import contextlib
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import support
from gradsan._torch import nodes
from gradsan.observe import device
from gradsan.observe.graph import workers

DEVICE = os.environ.get("GRADSAN_TEST_DEVICE", "cuda")
"""Where test_on_device.py runs. With "cpu", those tests can themselves be tried on a machine without a GPU."""


@contextlib.contextmanager
def synchronisations():
    """Gives a list which, after the block, has an item for each time that the host waited for the device."""
    found = []
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else lambda mode: None
    # The debug mode misses torch.cuda.synchronize(), which wait_for() calls.
    with support.all_warnings() as said, mock.patch.object(device, "wait_for", found.append):
        set_mode("warn")
        try:
            yield found
        finally:
            set_mode("default")
    found += [f"{one.filename}:{one.lineno}" for one in said if "called a synchronizing" in str(one.message)]


def _is_batched():
    if torch._C._are_functorch_transforms_active():
        return True
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting() > 0


class _Engine:
    def __init__(self, real, worker):
        self.real, self.worker = real, worker

    def __getattr__(self, name):
        return getattr(self.real, name)

    def run_backward(self, *arguments, **options):
        # The state of vmap is per thread, and only PyTorch's own workers inherit it.
        if _is_batched() or threading.current_thread().name.startswith("device"):
            return self.real.run_backward(*arguments, **options)
        return self.worker.submit(self.real.run_backward, *arguments, **options).result()


def _count_to(number):
    leaf = torch.ones(1, requires_grad=True)
    while nodes.next_sequence() < number:
        leaf.neg()


def on_a_new_thread(test):
    """Its sequence numbers start at 0, so a worker with a `lead` need not catch up with all earlier tests."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(test, *arguments, **fixtures).result()

    return run


@contextlib.contextmanager
def worker_thread(lead=None):
    """Nodes run on a thread that has sequence numbers of its own and no frames of the user's."""
    variable = torch.autograd.Variable
    with (
        ThreadPoolExecutor(1, thread_name_prefix="device") as worker,
        mock.patch.object(variable, "_execution_engine", _Engine(variable._execution_engine, worker)),
        mock.patch.object(workers, "runs_on_worker", lambda output: getattr(output, "grad_fn", None) is not None),
    ):
        if lead is not None:
            worker.submit(_count_to, nodes.next_sequence() + lead).result()
        yield


@contextlib.contextmanager
def late_answers():
    """A value that is read without waiting arrives two backward calls later. Gives the list of waits."""
    waits, under_way = [], [[], []]

    def send(flag):
        assert not torch._C._are_functorch_transforms_active(), "a transform would refuse the write to the slot"
        under_way[-1].append((slot := torch.tensor(device._UNANSWERED), int(flag)))
        return slot

    def deliver():
        for slot, value in under_way.pop(0):
            with torch._C._DisableFuncTorch():
                slot.fill_(value)
        under_way.append([])

    class Engine(_Engine):
        def run_backward(self, *arguments, **options):
            deliver()
            return self.real.run_backward(*arguments, **options)

    variable = torch.autograd.Variable
    with (
        mock.patch.object(variable, "_execution_engine", Engine(variable._execution_engine, None)),
        mock.patch.multiple(device, is_remote=lambda tensor: True, wait_for=waits.append, _send=send),
    ):
        yield waits


@contextlib.contextmanager
def imitated():
    """Both at once. Gives the list of waits."""
    with worker_thread(), late_answers() as waits:
        yield waits


_generators = []


@contextlib.contextmanager
def two_generators():
    """As on a machine with two GPUs, of which the first is the current one."""
    _generators[:] = [torch.Generator().manual_seed(index) for index in range(2)]

    def generator_of(device):
        return _generators[device if isinstance(device, int) else torch.device(device).index or 0]

    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 2,
        current_device=lambda: 0,
        get_rng_state=lambda device=0: generator_of(device).get_state(),
        set_rng_state=lambda state, device=0: generator_of(device).set_state(state),
    ):
        yield


def draw_on_second_gpu(shape):
    return torch.rand(shape, generator=_generators[1])


class WithoutFloat64(torch.Tensor):
    """A tensor on one of Apple's GPUs."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options or {})
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, torch.Tensor) and result.dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result
