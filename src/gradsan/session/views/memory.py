"""Finds the step whose graphs hold the most."""

from collections.abc import Iterable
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


class MemoryView(View):
    kind = "memory"

    def __init__(self, most_steps: int | None) -> None:
        super().__init__(most_steps)
        self.peak: Memory | None = None
        self.largest_graph, self.due, self.sampled = -1, 1, 0
        self.is_measured = False
        self.held: dict[int, dict[str, tuple[int, bool]]] = {}
        """By step, for the last three samples."""

    def begins(self, call: Call, seen: LiveContext) -> None:
        if self.has_stopped:
            return
        if self.step >= self.due:
            self.sampled, self.due = self.step, next_sample(self.step)
        own = saved_bytes(
            memory.take(seen.backward.request.outputs, self._optimizers()).graph.nodes
        )
        is_first_of_sample = self.step == self.sampled and self.step not in self.held
        self.is_measured = own > self.largest_graph or is_first_of_sample
        if (
            self.is_measured
        ):  # finding all the graphs that are alive takes a scan of every Python object
            self.largest_graph = max(self.largest_graph, own)
            self._measure(
                seen, memory.living_graphs() + list(seen.backward.request.outputs), self.step
            )

    def _measure(self, seen: LiveContext, outputs: list[object], step: int | None) -> None:
        taken, old = memory.take(outputs, self._optimizers()), self.peak
        if old is None or saved_bytes(taken.graph.nodes) > old.saved_bytes:
            self.peak = peak = memory.measure(
                taken, models.found(seen.heap, attribution.seen_running(taken))
            )
            peak.step = step
            if old:
                peak.outliving, peak.gradient_bytes = old.outliving, old.gradient_bytes
            self._tell(seen)

    def ends(self, call: Call, seen: LiveContext) -> None:
        if self.peak and self.is_measured:
            self.held[self.step] = memory.held_by_variables(seen.heap)
            self.held = dict(list(self.held.items())[-3:])
            self.peak.outliving = self._outliving()
            self._tell(seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        if self.peak is None and (graphs := memory.living_graphs()):  # a forward pass alone
            self._measure(cast(LiveContext, seen), list(graphs), None)
        self._tell(cast(LiveContext, seen))
        return ()

    def _outliving(self) -> list[Row]:
        steps, rows = list(self.held), []
        for name, (size, has_graph) in self.held[steps[-1]].items():
            sizes = [self.held[step].get(name, (0, False))[0] for step in steps]
            grows = len(sizes) == 3 and sizes[0] < sizes[1] < sizes[2]
            if grows or has_graph:
                growth = (size - sizes[0]) // max(steps[-1] - steps[0], 1) if grows else 0
                rows.append(Row(name, size, bytes_per_step=growth))
        return memory.ranked(rows)[:_MOST_VARIABLES]

    def _optimizers(self) -> list[Optimizer]:
        return list(self.session.recorder.optimizers.living().values())

    def _tell(self, seen: LiveContext) -> None:
        if self.peak:
            read_grad = self.session.recorder.sampler.threads.is_single
            memory.add_training_state(
                self.peak, models.found(seen.heap), self._optimizers(), read_grad=read_grad
            )
            self.session.log.publish("memory", memory=encode(self.peak))
