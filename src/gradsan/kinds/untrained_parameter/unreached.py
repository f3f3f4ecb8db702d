"""Parameters of an optimizer that get no gradient. That is a fault only if they are seen to run."""

import ast
from dataclasses import dataclass

from gradsan.kinds.common import cuts
from gradsan.kinds.untrained_parameter import wording
from gradsan.kinds.untrained_parameter.census import Census, Group
from gradsan.model.events import Cut, Use
from gradsan.model.finding import Finding
from gradsan.model.history import History
from gradsan.model.site import Stack, innermost
from gradsan.source import files, syntax


@dataclass
class Join:
    """What a cut left behind went into the loss of a call."""

    cut: Cut
    call: Stack
    feeds_a_layer: bool


def judge(group: Group, census: Census, joins: list[Join]) -> Finding | None:
    if group.in_eval_mode:
        return None
    history, leaves, optimizers = census.history, group.identities, group.leaves[0].optimizers
    if own := [join for join in joins if not join.cut.leaves.isdisjoint(leaves)]:
        loss = _call_before_step(history, optimizers)
        join = min(own, key=lambda join: (join.call != loss, not join.feeds_a_layer, join.cut.sequence))
        trains_others = any(census.leaves[key].optimizers & optimizers for key in census.trained)
        return None if trains_others and _may_be_meant(group, join) else wording.cut_off(group, census, join.cut)
    taken = [cut for cut in history.traced(Cut) if not cut.leaves.isdisjoint(leaves)]
    escapes = [
        cut for cut in taken if cut.escaped and cut.reason != "no-grad" and cut.leaves.isdisjoint(census.trained)
    ]
    if escapes and not group.is_copy:
        finding = wording.cut_off(group, census, escapes[-1])
        finding.evidence = "inferred"
        return finding
    uses = [use for use in history.traced(Use) if not use.leaves.isdisjoint(leaves)]
    if uses and not any(cut.before == uses[-1].before for cut in taken) and _is_dropped_there(uses[-1].stack):
        return wording.dropped(group, census, uses[-1].stack)
    return None


def _call_before_step(history: History, optimizers: frozenset[int]) -> Stack:
    update = next((update for update in reversed(history.updates) if update.optimizer in optimizers), None)
    return next((call.stack for call in reversed(history.calls) if update and call.index < update.before), ())


def _may_be_meant(group: Group, join: Join) -> bool:
    """An optimizer is often given a whole model, with its fixed backbone and its target network."""
    sort = cuts.sort_of(join.cut)
    if sort in ("no-grad", "inference"):
        return group.beside_trained or group.is_copy or not join.feeds_a_layer
    return sort in ("detach", "discrete", "sample", "library") and (group.is_copy or not join.feeds_a_layer)


def _is_dropped_there(stack: Stack) -> bool:
    """A model may hand back more than its caller wants, as BERT does. The trace cannot see a return."""
    node = files.node_at(innermost(stack))
    if node is None:
        return False
    statement = syntax.statement(node)
    if isinstance(statement, ast.Expr):
        return statement.value is node
    target = statement.targets[0] if isinstance(statement, ast.Assign) and statement.value is node else None
    if not isinstance(target, ast.Name):
        return False
    function = syntax.scope(statement)
    later = [read for read in syntax.variables(function) if syntax.start(read) >= syntax.end(statement)]
    handed_on = [read for read in later if not isinstance(syntax.parent(read), ast.Attribute | ast.BinOp)]
    return isinstance(function, ast.Module) or target.id not in map(syntax.text, handed_on)
