"""untrained-parameter: a parameter is remade in each step, is in no optimizer, or is not reached.

The parameter keeps its first values. The loss may stay flat, or go down because other layers learn.
A common cause is to replace a layer after the optimizer was built. It may begin in any step.

If an optimizer steps and no weight moves at all, that is reported here too, even if no cause is
found.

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

gradsan does not report a layer that is never called. It also assumes that you keep a network fixed
on purpose in these cases:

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
from gradsan.kinds.untrained_parameter.deciding.inventory import Fault, Inventory
from gradsan.kinds.untrained_parameter.deciding.tracker import FIRST_STEPS, LeafTracker
from gradsan.model.events import Audit, Call, Cut, ParameterMade, RequiresGrad
from gradsan.model.finding import Finding
from gradsan.model.leaves import LeafState

if TYPE_CHECKING:
    from gradsan.kinds.untrained_parameter import explaining
else:
    explaining = LazyModule("gradsan.kinds.untrained_parameter.explaining")

_FEW_LEAVES = 300
_BACK_OFF = 16
"""In a model with few leaves, a suspicion that is N steps old is checked again N/16 steps later."""


class UntrainedParameter(Detector):
    kind = "untrained-parameter"
    needs = (Audit, ParameterMade, Cut, RequiresGrad)
    least_steps = FIRST_STEPS

    def __init__(self) -> None:
        self._tracker = LeafTracker()
        self._early_findings: dict[int, Finding] = {}
        """What the first steps suggested, by the first leaf of each group. It is replaced later."""

    def on_event(self, event: object, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, RequiresGrad):
            self._tracker.note_flag(event)
        elif isinstance(event, ParameterMade):
            self._tracker.note_parameter(event)
        elif isinstance(event, Audit):
            yield from self._find_standstill(event, seen)

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if not call.accumulates:
            self._tracker.note_grad_call(call)
            return
        if call.nested:
            return
        self._tracker.note_cuts(call, seen)
        leaves = seen.leaves()
        for made in self._tracker.remade(call, leaves, seen):
            yield explaining.remade(made, Inventory(leaves, seen.history), seen)
        due = self._tracker.due(call, leaves, seen)
        if not due:
            return
        faults, inventory = self._tracker.judge(due, leaves, seen)
        for leaf in due:
            if leaf.identity in self._early_findings:
                yield Retraction(self._early_findings.pop(leaf.identity))
        for fault in faults:
            yield self._suspect(fault, inventory, seen)

    def _suspect(self, fault: Fault, inventory: Inventory, seen: Context) -> Provisional:
        finding = explaining.untrained(fault, inventory, seen)
        leaf = fault.group.leaves[0]
        raised_in = seen.history.step
        is_clear = False
        if not self._tracker.is_judged_for_good(leaf):
            self._early_findings[leaf.identity] = finding
        elif fault.cause == "idle":
            is_clear = fault.group.is_hidden or inventory.has_orphans
        return Provisional(
            finding,
            likely=is_clear,
            unless=lambda now: _is_disproved(leaf, raised_in, now),
            awaits_turn=not is_clear,
        )

    def _find_standstill(self, audit: Audit, seen: Context) -> Iterable[Verdict]:
        if standstill.is_explained(seen.causes()):
            return
        stopped = standstill.find(audit, seen.leaves(), seen.history)
        if stopped is None:
            return
        finding = explaining.standing_still(stopped, self._tracker.flags, seen)

        def is_disproved(now: Context) -> bool:
            if standstill.is_explained(now.causes() - {finding.cause}):
                return True
            return standstill.is_over(stopped, now.leaves(), now.history)

        yield Provisional(finding, unless=is_disproved, awaits_turn=stopped.reason == "no rate")


def _is_disproved(suspected: LeafState, raised_in: int, seen: Context) -> bool:
    """Whether the leaf has begun to train, has been frozen, or is explained by another finding."""
    leaves = seen.leaves(wait=seen.ending is not None)
    # A leaf can be looked at only while the program has it, so the end of the run may be too late.
    # The more leaves there are, the more each look costs.
    age = seen.history.step - raised_in
    pause = age * max(len(leaves), _FEW_LEAVES) // (_BACK_OFF * _FEW_LEAVES)
    seen.walk_in(seen.history.step + 1 + pause)

    if suspected.identity in seen.history.explained:
        return True
    leaf = leaves.get(suspected.identity)
    if leaf is None or leaf.since != suspected.since:
        return False
    if leaf.changed or not leaf.requires_grad:
        return True
    is_reached = bool(leaf.first_step or leaf.has_gradient)
    return is_reached and not suspected.has_gradient
