"""Hands each audit to the detectors, and keeps the counts of the closing lines."""

import torch

from gradsan.model.finding import Weights
from gradsan.observe.recorder import Recorder
from gradsan.observe.weights.audit import Auditor
from gradsan.observe.weights.tally import Tally
from gradsan.session.context import LiveContext
from gradsan.session.dispatch import Dispatcher


class Outcomes:
    def __init__(self, recorder: Recorder, dispatcher: Dispatcher) -> None:
        self._recorder = recorder
        self._dispatcher = dispatcher
        self.auditor = Auditor(recorder.optimizers, recorder.gradients, recorder.sampler.schedule)
        self._tally = Tally(self.auditor.records)
        self._counted: set[int] | None = None

    def after_walk(self, seen: LiveContext) -> bool:
        """Gives whether an audit was completed."""
        seen.backward.has_succeeded = True
        self._recorder.gradients.call_ends(seen.backward.call, seen.filled)
        audit = self.auditor.after_walk(seen.backward)
        if audit:
            self._dispatcher.call("on_event", seen, audit)
            self._find_models(seen)
        return audit is not None

    def at_end(self, seen: LiveContext) -> None:
        # Once the program is over, waiting for its device holds nothing up.
        is_over = seen.ending in ("finished", "cut short")
        try:
            audit = self.auditor.at_end(wait=is_over)
            if audit:
                self._dispatcher.call("on_event", seen, audit)
        except Exception:
            self._dispatcher.on_fault("auditing the weights")

    def count(self) -> Weights | None:
        return self._tally.count(self._recorder.history.update_count)

    def _find_models(self, seen: LiveContext) -> None:
        """The heap is searched again only if the program now trains other weights."""
        held = self._recorder.optimizers.parameters()
        trainable = {key for key, weight in held.items() if weight.requires_grad}
        if trainable != self._counted or self._tally.counts_as_frozen(map(id, seen.filled)):
            self._counted = trainable
            modules = [link.value for link in seen.near_heap.instances(torch.nn.Module)]
            self._tally.note_models(modules, held.values())
