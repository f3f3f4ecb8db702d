"""Puts back what a function has changed in models and optimizers that outlive it."""

import copy
import gc
from contextlib import ExitStack, suppress

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradsan._torch import hiding, tensor_info
from gradsan._torch.optimizers import parameters_of

_KEEPING_STATE = (torch.Tensor, Module, Optimizer, LRScheduler)


class Restorer:
    """Copies a tensor only on its first use, since a test suite may keep many models alive."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._saved: set[int] = set()
        self._existing: set[int] = set()
        """The ids of the leaves and buffers that were there before the function."""
        self._held: dict[int, Optimizer] = {}
        self._schedulers: list[LRScheduler] = []
        for value in gc.get_objects():
            if issubclass(type(value), _KEEPING_STATE):
                with suppress(RuntimeError):  # PyTorch leaves tensors around that it has emptied
                    self._note_living(value)

    def _note_living(self, value: object) -> None:
        if isinstance(value, torch.Tensor):
            is_leaf = tensor_info.base_of(value) is value and value.is_leaf
            if is_leaf and (value.requires_grad or isinstance(value, Parameter)):
                self._existing.add(id(value))
                self._undo.callback(_reset, value, "requires_grad", value.requires_grad)
        elif isinstance(value, Module) and "_modules" in vars(value):
            self._undo.callback(_reset, value, "training", vars(value).get("training"))
            self._existing.update(map(id, Module.buffers(value, recurse=False)))
        elif isinstance(value, Optimizer) and "param_groups" in vars(value):
            self._held.update(dict.fromkeys(map(id, parameters_of(value)), value))
        elif isinstance(value, LRScheduler):
            self._schedulers.append(value)

    def note(self, operands: list[torch.Tensor]) -> None:
        for tensor in operands:
            is_new = id(tensor) in self._existing and id(tensor) not in self._saved
            if is_new and tensor_info.has_plain_data(tensor) and tensor.is_leaf:
                self._save(tensor)

    def _save(self, tensor: torch.Tensor) -> None:
        self._saved.add(id(tensor))
        with hiding.unobserved():
            self._undo.callback(_put_back, tensor, tensor.detach().clone(), tensor.grad)
            tensor.grad = None
            optimizer = self._held.get(id(tensor))
            if optimizer is not None and id(optimizer) not in self._saved:
                self._save_optimizer(optimizer)

    def _save_optimizer(self, optimizer: Optimizer) -> None:
        self._saved.add(id(optimizer))
        self._save_state(optimizer)
        for scheduler in self._schedulers:
            if getattr(scheduler, "optimizer", None) is optimizer:
                self._save_state(scheduler)

    def _save_state(self, owner: Optimizer | LRScheduler) -> None:
        self._undo.callback(owner.load_state_dict, copy.deepcopy(owner.state_dict()))


def _reset(owner: object, name: str, value: object) -> None:
    if value is not None and getattr(owner, name) != value:
        setattr(owner, name, value)


def _put_back(tensor: torch.Tensor, values: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, values.device):
        tensor.data.copy_(values)
    else:
        tensor.data = values
    tensor.grad = gradient
