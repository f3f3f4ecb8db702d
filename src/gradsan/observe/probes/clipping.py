"""Reports the calls of PyTorch's functions for clipping, in the steps that are walked."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.nn import utils

from gradsan._torch import compiler, nodes, scaling
from gradsan._torch.wrapping import Afterwards, argument
from gradsan.model.probed import Clip
from gradsan.observe import stacks
from gradsan.observe.device import Answer, Question
from gradsan.observe.probes.base import Probe

_LIMITS = {
    "clip_grad_norm_": "max_norm",
    "clip_grads_with_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
}
_LARGE_SCALE = 64


class ClipProbe(Probe):
    events = (Clip,)
    subject = "clipping"
    _last_empty_iterator: object = None

    def install(self, undo: ExitStack) -> None:
        self._is_scale_large = Question()
        for name, limit_name in _LIMITS.items():
            if hasattr(utils, name):
                self.intercept(
                    undo, [utils, utils.clip_grad], name, partial(self._begin, limit_name)
                )

    def _begin(
        self, limit_name: str, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        may_read_grad = self.recorder.sampler.threads.is_single and not compiler.is_tracing()
        if not may_read_grad or not self._follows_walked_call():
            return None
        given = argument(arguments, options, 0, "parameters")
        limit = argument(arguments, options, 1, limit_name)
        clip = Clip(
            stacks.users_stack(frame),
            self.history.begun,
            float(limit) if isinstance(limit, int | float) else None,
            by_norm=limit_name == "max_norm",
            leaves=frozenset(),
            with_gradient=frozenset(),
        )
        if isinstance(given, torch.Tensor):
            return lambda _: self._end(clip, [given])
        if not isinstance(given, Iterator):
            return lambda _: self._end(clip, list(given or ()))

        # An iterator can be gone through only once, so its items are noted as PyTorch takes them.
        has_run_out = self._has_run_out(given)
        taken: list[Any] = []
        if arguments:
            arguments[0] = _noting(given, taken)
        else:
            options["parameters"] = _noting(given, taken)

        def end(result: object) -> None:
            clip.is_used_up = has_run_out and not taken
            self._last_empty_iterator = None if taken else given
            self._end(clip, taken)

        return end

    def _follows_walked_call(self) -> bool:
        calls = self.history.calls
        if not calls:
            return True
        is_latest = calls[-1].index + 1 == self.history.begun  # later ones may be only logged
        return is_latest and calls[-1].was_walked

    def _has_run_out(self, iterator: Iterator[Any]) -> bool:
        if isinstance(iterator, GeneratorType):
            return iterator.gi_frame is None
        return iterator is self._last_empty_iterator

    def _end(self, clip: Clip, parameters: list[torch.Tensor]) -> None:
        gradients = self.recorder.gradients
        with_gradient = [weight for weight in parameters if gradients.of(weight) is not None]
        clip.leaves = frozenset(map(id, parameters))
        clip.with_gradient = frozenset(map(id, with_gradient))
        gradients.record("clipped", clip.with_gradient)
        scaler, calls = gradients.scaler, self.history.calls
        if scaler and calls and calls[-1].is_scaled and not nodes.is_capturing():
            with nodes.unobserved():
                scale = scaling.scale_of(scaler)
                # A GPU answers after this clip is judged. The scale changes slowly, so an earlier answer will do.
                self._is_scale_large.update(Answer(scale >= _LARGE_SCALE))
                clip.is_scale_large = self._is_scale_large
                clip.scale = float(scale) if scale.is_cpu else None
            living = self.recorder.optimizers.living()
            clip.unscaled = frozenset(
                number for number in living if scaling.has_unscaled(scaler, living[number])
            )
        self.emit(clip)


def _noting(items: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
    """A generator stays one, since PyTorch warns only about a generator that is empty."""

    def note(item: Any) -> Any:
        taken.append(item)
        return item

    return (note(item) for item in items) if isinstance(items, GeneratorType) else map(note, items)
