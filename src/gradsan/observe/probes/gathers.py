"""Adds a cut to the trace where a collective gathers a tensor, and leaves its graph behind."""

from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan._torch.wrapping import Afterwards
from gradsan.model.events import Cut, Sources
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.probes.base import Probe
from gradsan.observe.trace.cut_off import leaves_under, path_down

_PARAMETERS = {
    "all_gather": ("tensor_list", "tensor"),
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "all_gather_single": ("output_tensor", "input_tensor"),
}


class GatherProbe(Probe):
    events = (Cut,)
    subject = "collectives"

    def install(self, undo: ExitStack) -> None:
        for name in _PARAMETERS:
            if hasattr(torch.distributed, name):
                self.intercept(undo, [torch.distributed], name, partial(self._begin, name))

    def _begin(
        self, name: str, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        if not (self.recorder.tracer.is_on and torch.is_grad_enabled()):
            return None
        given = dict(zip(_PARAMETERS[name], arguments, strict=False)) | options
        outputs, local = map(given.get, _PARAMETERS[name])
        if not isinstance(local, torch.Tensor) or nodes.settled_grad_fn(local) is None:
            return None

        def end(result: object) -> None:
            reader = self.recorder.tracer.ops
            cut = reader.cuts.cut("gather", name, leaves_under([local]), frame)
            cut.path = path_down(local, Numbering(self.history))
            cut.terms |= {cut.path[0].sequence}
            for output in outputs if isinstance(outputs, list) else [outputs]:
                if isinstance(output, torch.Tensor):
                    reader.provenance.assign(output, Sources((cut,)))

        return end
