"""Runs told as plain data: no tensor is made, and the file that their lines are in does not exist."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from gradsan.kinds import Provisional, Retraction
from gradsan.model.events import Call, Update
from gradsan.model.graph import Graph, Leaf, Node, Save, State
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.model.scene import Scene
from gradsan.model.site import Site


def at(line):
    return (Site("nowhere.py", line),)


class Run:
    """Builds one graph and the history around it, in the order in which things happen."""

    def __init__(self):
        self.graph, self.history, self.owners = Graph(), History(step=1), {}

    def leaf(self, optimizer=0):
        node = self.op("AccumulateGrad", 0)
        node.stack, node.sequence = (), 2**64 - 1
        node.leaf = Leaf(node.index, True, frozenset({optimizer} - {None}))
        if optimizer is not None:
            self.owners[node.index] = node.leaf.optimizers
        return node

    def op(self, name, line, *operands, held="", saves=False, cuts=()):
        """An operand of None is a constant."""
        index, inputs = len(self.graph.nodes), tuple(operand and operand.index for operand in operands)
        node = Node(index, f"{name}Backward0", index, inputs, shape=(2,), stack=at(line), cuts=cuts)
        node.saves = (Save("result", State.LIVE, (2,), storage=index, bytes=8),) * saves
        node.born, node.step, node.holders = self.history.begun, self.history.step, (Holder(held),) * bool(held)
        self.history.last_made[node.stack] = node.born
        self.graph.nodes.append(node)
        return node

    def note(self, event):
        event.before, event.sequence = self.history.begun, len(self.graph.nodes)
        self.history.trace.append(event)
        return event

    def begin(self, line, loss, **options):
        """The scene of a call that is about to run."""
        graph = Graph(list(self.graph.nodes), [loss.index] if loss else [])
        call = Call(self.history.begun, self.history.step, at(line), **{"traced": True, **options})
        reached = graph.below(graph.root_nodes)
        call.leaves = call.depends = frozenset(node.leaf.identity for node in reached if node.leaf)
        call.cuts = frozenset(cut for node in reached for cut in node.cuts)
        call.reruns = frozenset(node.ran_in.stack for node in reached if node.ran_in and not node.leaf)
        call.top_sequence = loss.sequence if loss else 0
        self.history.begun += 1
        self.history.calls.append(call)
        return Scene(graph, call, self.history, owners=self.owners)

    def finish(self, scene):
        for node in scene.graph.below(scene.graph.root_nodes):
            node.ran_in = scene.call
            for save in node.saves if not scene.call.retains else ():
                save.state = State.FREED
        return scene.call

    def backward(self, line, loss, **options):
        return self.finish(self.begin(line, loss, **options))

    def update(self, line, optimizer=0):
        history = self.history
        history.updates.append(Update(optimizer, history.begun, history.step, at(line)[0], len(self.graph.nodes)))
        history.stepping.add(optimizer)
        return history.updates[-1]

    def next_step(self):
        self.history.step += 1


@dataclass
class Seen:
    """A Context that gives the answers it was made with."""

    history: History
    current: Scene | None = None
    states: dict = field(default_factory=dict)
    homes: dict = field(default_factory=dict)
    stale: list = field(default_factory=list)
    holding: list = field(default_factory=list)
    grads: dict = field(default_factory=dict)
    steps_alive: int = 0
    ending: str | None = None

    @classmethod
    def of(cls, scene, **answers):
        return cls(scene.history, scene, **answers)

    def scene(self, *, named=True):
        return self.current

    def leaves(self, *, wait=False):
        return self.states

    def places(self, leaves):
        return self.homes

    def gradients(self):
        return dict(self.grads)

    def stamps(self):
        return {key: gradient.stamp for key, gradient in self.grads.items()}

    def owners(self):
        return {key: gradient.optimizers for key, gradient in self.grads.items()}

    def oldest_step(self):
        return None

    def has_custom_functions(self):
        return True

    def has_gradient(self, leaves):
        return SimpleNamespace(value=any(self.grads[leaf].stamp for leaf in leaves if leaf in self.grads))

    def trace_next(self):
        pass

    def stale_nodes(self):
        return self.stale

    def live_steps(self, more_than=0):
        return self.steps_alive

    def holding_variables(self, *, thorough):
        return self.holding

    def unnamed_holding_variables(self):
        return []

    def findings(self):
        return []

    def causes(self):
        return set()

    def walk_in(self, step):
        pass

    def follow(self, leaves):
        pass


def standing(verdicts, seen=None):
    """The findings that are left when the verdicts have been taken in turn, and each `unless` has been asked."""
    kept = {}
    for verdict in verdicts:
        finding = verdict.finding if isinstance(verdict, Provisional | Retraction) else verdict
        kept[finding.cause] = finding
        unless = isinstance(verdict, Provisional) and verdict.unless
        if isinstance(verdict, Retraction) or (unless and unless(seen or Seen(History(), ending="finished"))):
            del kept[finding.cause]
    return list(kept.values())


def told(verdicts, seen=None):
    return [
        (one.kind, one.names[0] if one.names else None, one.origin and one.origin.line, one.fixes[0].kind)
        for one in standing(verdicts, seen)
    ]
