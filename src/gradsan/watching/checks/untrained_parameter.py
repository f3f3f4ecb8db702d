"""Compares the leaves that backward passes reach with those that optimizers hold, and with those that move."""

import weakref
from collections import Counter
from dataclasses import dataclass

import torch
from torch.nn import Module, Parameter

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD
from gradsan.model.finding import Finding
from gradsan.model.scene import Scene
from gradsan.model.site import Stack
from gradsan.rules import untrained_parameter
from gradsan.rules.untrained_parameter import Census, Group
from gradsan.watching import members, snapshot
from gradsan.watching.answers import Answer
from gradsan.watching.holders import Heap, Link
from gradsan.watching.idleness import Idleness
from gradsan.watching.leaves import Fingerprint
from gradsan.watching.visit import CERTAIN_AFTER, Check, Visit

ENOUGH_STEPS = 12
_MOST_GROUPS = 8


@dataclass
class Suspect:
    finding: Finding
    values: Fingerprint
    unreached: bool
    since: int
    changed: Answer | None = None


class UntrainedParameter(Check):
    def prepare(self) -> None:
        self.fresh: Counter[Stack] = Counter()
        """For each place, the looks at which it used a parameter that had not been seen before."""
        self.known: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.settled: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Leaves that train, or have been judged."""
        self.stepping: set[int] = set()
        self.suspects: list[Suspect] = []
        self.idleness = Idleness(self.session)

    def every_call(self, visit: Visit) -> None:
        self.idleness.listen(visit.call.step)

    def stepped(self, number: int) -> None:
        self.stepping.add(number)
        if self.suspects:
            with nodes.unobserved():
                self._review()

    def close(self) -> None:
        with nodes.unobserved():
            self._review(final=True)
        for suspect in self.suspects if self.session.is_cut_short else ():  # its turn may have been yet to come
            self.session.ledger.retract(suspect.finding)

    def _review(self, *, ask: bool = False, final: bool = False) -> None:
        for suspect in list(self.suspects):
            tensor = suspect.values.tensor()
            if tensor is None:
                continue
            reached = suspect.unreached and (tensor.grad is not None or not tensor.requires_grad)
            cleared = reached or suspect.values.was_written() or (suspect.changed and suspect.changed.value)
            is_due = self.session.step >= suspect.since + CERTAIN_AFTER
            if not cleared and (ask or final or is_due):
                suspect.changed = suspect.values.changed(wait=final or is_due)
                cleared = suspect.changed.value
            if cleared:
                self.session.ledger.retract(suspect.finding)
            elif not is_due:
                continue
            else:
                self.session.ledger.add(suspect.finding)
            self.suspects.remove(suspect)

    def after(self, visit: Visit) -> None:
        if not visit.call.accumulates:  # what grad() is asked about is a coordinate, or is updated by hand
            self.settled.update({id(t): t for t in visit.request.inputs if isinstance(t, torch.Tensor)})
            return
        leaves, step = self.session.leaves, visit.call.step
        self._review(ask=True)
        owners, reached = leaves.owners(), [leaf for _, leaf in visit.leaves()]
        self._look_for_remade(
            visit, [leaf for leaf in reached if isinstance(leaf, Parameter) and id(leaf) not in owners]
        )
        if step < ENOUGH_STEPS or visit.call.nested:
            return
        candidates = [
            leaf
            for leaf in reached
            if id(leaf) not in self.settled and not owners.get(id(leaf), frozenset()) & self.stepping
            if leaves.tracked[id(leaf)].first_step + ENOUGH_STEPS - 2 <= step
        ]
        if (idle := self.idleness.among(candidates, step)) is None:
            return
        unreached = self._unreached() if self.session.is_single_threaded else []
        if (idle or unreached) and (self.stepping or any(map(leaves.has_moved, reached))):
            self.settled.update({id(tensor): tensor for tensor in idle + unreached})
            self._judge(visit, idle, unreached)

    def _unreached(self) -> list[torch.Tensor]:
        leaves, found = self.session.leaves, []
        for number, optimizer in leaves.living().items():
            if number in self.stepping and self.session.step >= leaves.built_in[number] + ENOUGH_STEPS - 1:
                found += [
                    tensor
                    for group in optimizer.param_groups
                    for tensor in group["params"]
                    if id(tensor) not in leaves.tracked and id(tensor) not in self.settled
                    if tensor.requires_grad and nodes.has_plain_data(tensor)
                    if tensor.is_leaf and tensor.grad is None and tensor not in optimizer.state
                    if nodes.version(tensor) == leaves.first_versions.get(id(tensor))
                ]
        return found

    def _look_for_remade(self, visit: Visit, strays: list[torch.Tensor]) -> None:
        new = {id(leaf): leaf for leaf in strays if id(leaf) not in self.known}
        self.known.update(new)
        for stack, leaf in {used: new[key] for key, used in _users(visit, set(new)).items()}.items():
            self.fresh[stack] += 1
            if self.fresh[stack] == 5 and visit.call.step >= 5:
                held = any(link.value is leaf for link in visit.heap.tensors)
                scene = visit.scene(named=False)[0]
                if finding := untrained_parameter.remade(scene, stack, self._census(visit, [], []), held=held):
                    self.report(finding, visit.call)

    def _census(self, visit: Visit, idle: list[torch.Tensor], unreached: list[torch.Tensor]) -> Census:
        leaves, history = self.session.leaves, self.session.history
        owners, never = leaves.owners(), set(map(id, unreached))
        reached = {id(leaf): leaf for _, leaf in visit.leaves() if isinstance(leaf, Parameter) or id(leaf) in owners}
        held = {id(t): t for parameters in leaves.held().values() for t in parameters if t.requires_grad}
        everything = reached | held | {id(tensor): tensor for tensor in idle}
        trained = [
            tensor
            for key, tensor in everything.items()
            if key not in never and (owners.get(key, frozenset()) & self.stepping or leaves.has_moved(tensor))
        ]
        built = next((history.optimizers.get(number, ()) for number in sorted(self.stepping)), ())
        census = Census(sum(t.numel() for t in trained), sum(t.numel() for t in everything.values()), built)
        layers = {id(link.value) for link in visit.heap.tensors if _is_in_module(link)}
        census.trains_modules = any(id(tensor) in layers for tensor in trained)
        return census

    def _judge(self, visit: Visit, idle: list[torch.Tensor], unreached: list[torch.Tensor]) -> None:
        heap, leaves = visit.heap, self.session.leaves
        links = _best_links(heap)
        census, scene = self._census(visit, idle, unreached), visit.scene(named=False)[0]
        orphans = [tensor for tensor in unreached if id(tensor) not in links]
        census.has_orphans = not heap.gave_up and (bool(orphans) or (bool(unreached) and not census.trained))
        users, owners, waiting = _users(visit, set(map(id, idle))), leaves.owners(), set(map(id, idle + unreached))
        moving = {key for key in links if key not in waiting and (key in owners or key in leaves.tracked)}
        training = {id(step.value) for key in moving for step in links[key].chain()[:-1]}
        found = False
        for tensors, is_idle in ((idle, True), (unreached, False)):
            for tensor, group in _groups(heap, [(t, links[id(t)]) for t in tensors if id(t) in links], training):
                if is_idle:
                    group.used, group.late = users.get(id(tensor), ()), leaves.tracked[id(tensor)].first_step > 3
                    built = [self.session.history.optimizers.get(number, ()) for number in owners.get(id(tensor), ())]
                    group.idle_optimizer = next(iter(built), ())
                found |= self._accuse(visit, scene, tensor, group, census, is_idle)
            if found and census.has_orphans:
                return

    def _accuse(
        self, visit: Visit, scene: Scene, tensor: torch.Tensor, group: Group, census: Census, idle: bool
    ) -> bool:
        if idle:
            is_data = not (group.is_parameter or group.hidden or census.has_orphans) and tensor.numel() > 16
            finding = None if is_data else untrained_parameter.not_updated(group, census)
        else:
            finding = untrained_parameter.not_reached(scene, group, census)
        if finding:
            certain = idle and (group.hidden or census.has_orphans)
            if certain and self.session.leaves.has_moved(tensor, wait=True):  # a GPU's answer is some steps old
                return False
            self.report(finding, visit.call, provisional=not certain)
            if not certain:
                self.session.routine.allowed = False  # each step must be seen while the tensor is still alive
                self.suspects.append(Suspect(finding, Fingerprint(tensor), not idle, visit.call.step))
        return finding is not None


def _users(visit: Visit, identities: set[int]) -> dict[int, Stack]:
    """Where each of these leaves is used."""
    found: dict[int, Stack] = {}
    for node in visit.numbers if identities else ():
        for other, _ in node.next_functions:
            if type(other) is ACCUMULATE_GRAD and id(other.variable) in identities:
                record = snapshot.record_of(node)
                found[id(other.variable)] = () if record is None else record.stack
    return found


def _is_in_module(link: Link) -> bool:
    return link.owner is not None and issubclass(type(link.owner.value), Module)


def _is_nameable(link: Link) -> bool:
    """A trainer that holds the model is too wide a name for it."""
    return issubclass(type(link.value), Module | torch.Tensor | list | dict | tuple)


def _best_links(heap: Heap) -> dict[int, Link]:
    """For each leaf, the way to it through its model; those that only an optimizer holds have none."""
    best: dict[int, Link] = {}
    for link in heap.tensors:
        if not any(issubclass(type(step.value), torch.optim.Optimizer) for step in link.chain()):
            known = best.get(id(link.value))
            if known is None or (_is_in_module(link) and not _is_in_module(known)):
                best[id(link.value)] = link
            node = nodes.settled_grad_fn(link.value) if _is_in_module(link) else None
            if node is not None and len(below := list(nodes.walk([node], 3) or ())) > 1:
                leaves = [other.variable for other in below if type(other) is ACCUMULATE_GRAD]
                best.update({id(leaf): link for leaf in leaves if len(leaves) == 1 and id(leaf) not in best})
    return best


def _groups(heap: Heap, links: list[tuple[torch.Tensor, Link]], training: set[int]) -> list[tuple[torch.Tensor, Group]]:
    """Each tensor goes to the outermost attribute or variable above it in which nothing trains."""
    groups: dict[str, tuple[torch.Tensor, Group]] = {}
    for tensor, link in links:
        chain, holder = link.chain(), heap.holder(link)
        depth = next(i for i, step in enumerate(chain) if id(step.value) not in training and _is_nameable(step))
        if depth == len(chain) - 2 == 0 and link.label not in ("weight", "bias") and _is_in_module(link):
            depth += 1  # a parameter that the user declared has a name of its own
        modules = [i for i, step in enumerate(chain) if issubclass(type(step.value), Module)]
        inside = bool(modules) and id(chain[modules[0]].value) in training
        plain = [step for step in chain[modules[0] : -1] if not issubclass(type(step.value), Module)] if inside else []
        is_parameter = isinstance(link.value, Parameter)
        group = Group(holder, depth, hidden=inside and (bool(plain) or not is_parameter), is_parameter=is_parameter)
        group.beside_trained, group.is_copy = inside, link.value is not tensor
        group.in_eval_mode = bool(modules) and members.attributes(chain[modules[-1]].value).get("training") is False
        groups.setdefault(str(group.owner), (tensor, group))
    return list(groups.values())[:_MOST_GROUPS]
