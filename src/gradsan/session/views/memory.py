"""Finds the step whose graphs hold the most."""

from collections.abc import Iterable
from itertools import pairwise
from typing import cast

from torch.optim import Optimizer

from gradsan.kinds.interface import Context, Verdict
from gradsan.model.codec import encode
from gradsan.model.events import Call
from gradsan.model.graph import saved_bytes
from gradsan.model.memory import Memory, Row
from gradsan.observe.graph import attribution, memory
from gradsan.observe.heap import models
from gradsan.session.context import LiveContext
from gradsan.session.views.base import View, next_sample

_MOST_VARIABLES = 12
_SAMPLES_TO_SEE_GROWTH = 3


class MemoryView(View):
    kind = "memory"

    def __init__(self, most_steps: int | None) -> None:
        super().__init__(most_steps)
        self.peak: Memory | None = None
        self._largest_graph = -1
        self._sampled_step = 0
        self._next_sampled_step = 1
        self._is_measured = False
        self._held: dict[int, dict[str, tuple[int, bool]]] = {}
        """For each of the last samples: the bytes of each variable, and whether it has a graph."""

    def begins(self, call: Call, seen: LiveContext) -> None:
        if self.has_stopped:
            return
        if self.step >= self._next_sampled_step:
            self._sampled_step = self.step
            self._next_sampled_step = next_sample(self.step)
        outputs = list(seen.backward.request.outputs)
        size = saved_bytes(memory.take(outputs, self._optimizers()).graph.nodes)
        is_first_of_sample = self.step == self._sampled_step and self.step not in self._held
        # Finding all living graphs takes a scan of every Python object, so it is seldom done.
        self._is_measured = size > self._largest_graph or is_first_of_sample
        if self._is_measured:
            self._largest_graph = max(self._largest_graph, size)
            self._measure(seen, memory.living_graphs() + outputs, self.step)

    def _measure(self, seen: LiveContext, outputs: list[object], step: int | None) -> None:
        taken = memory.take(outputs, self._optimizers())
        old = self.peak
        if old and saved_bytes(taken.graph.nodes) <= old.saved_bytes:
            return
        self.peak = memory.measure(taken, models.found(seen.heap, attribution.seen_running(taken)))
        self.peak.step = step
        if old:
            self.peak.outliving = old.outliving
            self.peak.gradient_bytes = old.gradient_bytes
        self._publish(seen)

    def ends(self, call: Call, seen: LiveContext) -> None:
        if self.peak is None or not self._is_measured:
            return
        self._held[self.step] = memory.held_by_variables(seen.heap)
        for step in list(self._held)[:-_SAMPLES_TO_SEE_GROWTH]:
            del self._held[step]
        self.peak.outliving = self._outliving()
        self._publish(seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        live = cast(LiveContext, seen)
        if self.peak is None:  # the program may have run a forward pass alone
            graphs = memory.living_graphs()
            if graphs:
                self._measure(live, list(graphs), None)
        self._publish(live)
        return ()

    def _outliving(self) -> list[Row]:
        steps = list(self._held)
        rows = []
        for name, (size, has_graph) in self._held[steps[-1]].items():
            sizes = [self._held[step].get(name, (0, False))[0] for step in steps]
            if _keeps_growing(sizes):
                growth = (size - sizes[0]) // (steps[-1] - steps[0])
                rows.append(Row(name, size, bytes_per_step=growth))
            elif has_graph:
                rows.append(Row(name, size, bytes_per_step=0))
        return memory.ranked(rows)[:_MOST_VARIABLES]

    def _optimizers(self) -> list[Optimizer]:
        return list(self.session.recorder.optimizers.living().values())

    def _publish(self, seen: LiveContext) -> None:
        if self.peak is None:
            return
        read_grad = self.session.recorder.sampler.threads.is_single
        memory.add_training_state(
            self.peak, models.found(seen.heap), self._optimizers(), read_grad=read_grad
        )
        self.session.log.publish("memory", memory=encode(self.peak))


def _keeps_growing(sizes: list[int]) -> bool:
    if len(sizes) < _SAMPLES_TO_SEE_GROWTH:
        return False
    return all(earlier < later for earlier, later in pairwise(sizes))
