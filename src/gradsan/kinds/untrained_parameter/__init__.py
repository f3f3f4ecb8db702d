"""untrained-parameter: a parameter is remade in each step, is in no optimizer, or is not reached.

The parameter keeps its first values. The loss may stay flat, or go down because other layers learn.
A common cause is to replace a layer after the optimizer was built. It may begin in any step.

If an optimizer steps and no weight moves at all, that is reported here too, even if no cause is found.

The mistake:

    model = nn.Linear(2, 2)
    model.extra = [nn.Linear(2, 1)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(30, 4, 2):
        optimizer.zero_grad()
        model.extra[0](model(x)).pow(2).mean().backward()
        optimizer.step()

The fix registers it, so that parameters() finds it, before the optimizer is built:

    model = nn.Linear(2, 2)
    model.extra = nn.ModuleList([nn.Linear(2, 1)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(30, 4, 2):
        optimizer.zero_grad()
        model.extra[0](model(x)).pow(2).mean().backward()
        optimizer.step()

Make layers in __init__, not in forward. If the optimizer has the parameter and the graph is cut on
the way to it, see no-graph. To keep weights fixed on purpose, say so with requires_grad_(False).

gradsan does not report a layer that is never called. It also assumes that you keep a network fixed on
purpose in these cases:

- It is in eval mode, or runs under no_grad.
- Its weights were copied, loaded, or trained by an earlier loop.
- It only computes a target, or compares a prediction with one.
- The optimizer has only the last layers of the model, or less than half of its weights.

Not reported, because the network only serves to optimise its input:

    net, picture = nn.Linear(2, 1), torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([picture], lr=0.1)
    for step in range(30):
        optimizer.zero_grad()
        net(picture).pow(2).sum().backward()
        optimizer.step()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.kinds.untrained_parameter.deciding import standstill
from gradsan.kinds.untrained_parameter.deciding.census import Census, Fault
from gradsan.kinds.untrained_parameter.deciding.inquiry import FIRST_STEPS, Inquiry
from gradsan.model.events import Audit, Call, Cut, ParameterMade, RequiresGrad
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.untrained_parameter import explaining
else:
    explaining = LazyModule("gradsan.kinds.untrained_parameter.explaining")

_FEW_LEAVES = 300


class UntrainedParameter(Detector):
    kind = "untrained-parameter"
    needs = (Audit, ParameterMade, Cut, RequiresGrad)
    least_steps = FIRST_STEPS

    def __init__(self) -> None:
        self.inquiry = Inquiry()
        self.early: dict[int, Finding] = {}
        """By the first leaf of its group, what the first steps suggested. A second look replaces it."""

    def on_event(self, event: object, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, RequiresGrad):
            self.inquiry.note_flag(event)
        elif isinstance(event, ParameterMade):
            self.inquiry.note_parameter(event)
        elif isinstance(event, Audit):
            yield from self._find_standstill(event, seen)

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if call.nested and call.accumulates:
            return
        self.inquiry.note_call(call, seen)
        if not call.accumulates:
            return
        leaves = seen.leaves()
        for made in self.inquiry.remade(call, leaves, seen):
            yield explaining.remade(made, Census(leaves, seen.history), seen)
        due = self.inquiry.due(call, leaves, seen)
        if not due:
            return
        faults, census = self.inquiry.judge(due, leaves, seen)
        for leaf in due:
            if finding := self.early.pop(leaf.identity, None):
                yield Retraction(finding)
        for fault in faults:
            yield self._suspect(fault, census, seen)

    def _suspect(self, fault: Fault, census: Census, seen: Context) -> Provisional:
        finding = explaining.of(fault, census, seen)
        first = fault.group.leaves[0]
        raised_at = seen.history.step
        is_closed = self.inquiry.is_closed(first)
        if not is_closed:
            self.early[first.identity] = finding

        def is_disproved(now: Context) -> bool:
            step = now.history.step
            leaves = now.leaves(wait=now.ending is not None)
            # A leaf can be looked at only while the program has it. The more leaves, the dearer each look.
            now.walk_in(
                step + 1 + (step - raised_at) * max(len(leaves), _FEW_LEAVES) // (16 * _FEW_LEAVES)
            )
            leaf = leaves.get(first.identity)
            if first.identity in now.history.explained:
                return True
            if leaf is None or leaf.since != first.since:
                return False
            was_reached = not first.has_gradient and (leaf.first_step or leaf.has_gradient)
            return bool(leaf.changed or was_reached or not leaf.requires_grad)

        is_plain = (
            fault.cause == "idle" and (fault.group.is_hidden or census.has_orphans) and is_closed
        )
        return Provisional(finding, likely=is_plain, unless=is_disproved, awaits_turn=not is_plain)

    def _find_standstill(self, audit: Audit, seen: Context) -> Iterable[Verdict]:
        if standstill.is_explained(seen.causes()):
            return
        found = standstill.find(audit, seen.leaves(), seen.history)
        if found is None:
            return
        finding = explaining.standing_still(found, self.inquiry.flags, seen)

        def is_disproved(now: Context) -> bool:
            has_cause = standstill.is_explained(now.causes() - {finding.cause})
            return has_cause or standstill.is_over(found, now.leaves(), now.history)

        yield Provisional(finding, unless=is_disproved, awaits_turn=found.reason == "no rate")
