"""Faults that begin after a loop has settled, inside a call whose nodes are no longer recorded."""

import textwrap
from unittest import mock

import pytest
import torch

import gradsan
import support
import updates
from gradsan.model.finding import KINDS
from gradsan.observe import budget, sampler
from gradsan.observe.graph.repeats import RepeatedCalls
from gradsan.session import current

pytestmark = pytest.mark.usefixtures("each_way")
LATE = 230
"""By then only the routine walks are left, and calls are logged in batches of the largest size."""
STEPS = 530
"""Just past the first routine trace after LATE."""
PROGRAM = """
from torch.utils.checkpoint import checkpoint
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        ctx.save_for_backward(x)
        ctx.slip = slip
        return x**3
    @staticmethod
    def backward(ctx, grad):
        right = 3 * grad * ctx.saved_tensors[0] ** 2
        return {{"count": (right,), "factor": (2 * right, None)}}.get(ctx.slip, (right, None))  # returned
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.gate = nn.Linear(3, 3).requires_grad_(False)
        self.state, self.bonus, self.seen = torch.zeros(3), 0, []
    def forward(self, x):
        hidden = self.first(x).tanh()
        for _ in range({rounds}):
            hidden = (self.second(hidden) + self.state).sigmoid()
{inside}
        return self.head(hidden).pow(2).mean() + self.bonus
def validate():
    return [net(x) for x in torch.randn(150, 3)]
net = model = Net()
{before}
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range({steps}):
    late, once = step >= {late}, step == {late}
    optimizer.zero_grad()
    loss = model(torch.randn(3))
{outside}
    optimizer.step()
    if step == 199:
        with torch.no_grad():
            validate()
"""
ONE_LENGTH = "2"
LENGTHS_VARY = "1 + step % 5"
BACKWARD = "loss.backward()"
FAULTS = {
    "a state that a late branch keeps": ("carried-state", "if late:\n    self.state = hidden * 0.5  # here", BACKWARD),
    "a state that is no longer detached": (
        "carried-state",
        "hidden = hidden.exp()  # here\nself.state = hidden if late else hidden.detach()",
        BACKWARD,
    ),
    "a value that one step computes": (
        "computed-once",
        "if once:\n    self.bonus = self.first.weight.exp().sum()  # here",
        BACKWARD,
    ),
    "a second call": (
        "shared-graph",
        "self.kept = hidden.exp()  # here\nhidden = self.kept",
        "loss.backward()\nif late:\n    net.kept.sum().backward()",
    ),
    "a write": ("modified-in-place", "if late:\n    hidden.mul_(2)  # here", BACKWARD),
    "a list that grows": ("graph-leak", "if late:\n    self.seen.append(hidden)  # here", BACKWARD),
    "a list of values beside the loss": (
        "graph-leak",
        "size = self.head.weight.norm()\nif late:\n    self.seen.append(size)  # here",
        BACKWARD,
    ),
    "validation with a graph": (
        "graph-leak",
        "",
        "loss.backward()\nif once:\n    for x in torch.randn(150, 3):\n        net.seen.append(net(x))  # here",
    ),
    "a value that goes stale": (
        "stale-graph",
        "if once:\n    self.bonus = self.first.weight.clone().sum()  # here",
        BACKWARD,
    ),
    "a term that is cut": (
        "cut-term",
        "if late:\n    self.bonus = self.first.weight.abs().sum().item()  # here",
        BACKWARD,
    ),
    "a read of a middle value's gradient": (
        "non-leaf-grad",
        "self.kept = hidden.exp()  # here\nhidden = self.kept",
        "loss.backward()\nif late:\n    net.kept.grad",
    ),
    "a penalty without a graph": (
        "constant-gradient",
        "",
        "if late:\n    (slope,) = torch.autograd.grad(loss, net.head.weight, retain_graph=True)  # here\n"
        "    loss = loss + slope.pow(2).sum()\nloss.backward()",
    ),
    "a graph that is retained": (
        "needless-retain",
        "",
        "if late:\n    loss.backward(retain_graph=True)  # here\nelse:\n    loss.backward()",
    ),
    "a layer made in each step": (
        "untrained-parameter",
        "if late:\n    hidden = nn.Linear(3, 3)(hidden)  # here",
        BACKWARD,
    ),
    "a conversion": ("forbidden-operation", "hidden = hidden.exp()  # here\nif late:\n    hidden.numpy()", BACKWARD),
    "a loss that is rebuilt": ("no-graph", "if late:\n    return torch.tensor(hidden.sum().item())  # here", BACKWARD),
    "a loss that is detached": ("no-graph", "", "if late:\n    loss = loss.detach()  # here\nloss.backward()"),
    "an output that is detached": (
        "no-graph",
        "",
        "if late:\n    loss = loss.detach()  # here\nnn.functional.mse_loss(loss, torch.ones(())).backward()",
    ),
    "a layer behind a rounding": (
        "zero-gradient",
        "if late:\n    hidden = hidden + self.gate.requires_grad_()(x).round()  # here",
        BACKWARD,
    ),
    "gradients that are cleared too soon": (
        "step-order",
        "",
        "loss.backward()\nif late:\n    optimizer.zero_grad()  # here",
    ),
    "a root of zero": ("nan-gradient", "if late:\n    hidden = hidden + (hidden * 0).sqrt()  # here", BACKWARD),
    "a region that counts its runs": (
        "checkpoint-mismatch",
        "def region(x):\n    self.seen.append(1)\n    scaled = x * len(self.seen)  # here\n    return scaled.sin()\n"
        "if late:\n    hidden = checkpoint(region, hidden, use_reentrant=False)",
        BACKWARD,
    ),
    "a layer that DDP waits for": (
        "unreduced-parameter",
        "if not late:\n    hidden = self.gate(hidden)  # here",
        BACKWARD,
        "net.gate.requires_grad_()\nmodel = nn.parallel.DistributedDataParallel(net)",
    ),
    "too few gradients": ("wrong-backward", "hidden = Cube.apply(hidden, late and 'count')", BACKWARD),
    "a wrong slope": ("wrong-backward", "if late:\n    hidden = Cube.apply(hidden, 'factor')", BACKWARD),
}
NOT_TRACED = {"a loss that is rebuilt", "a loss that is detached", "an output that is detached"}
NOT_RECORDED = {"a value that one step computes", "a write", "a value that goes stale"}
"""Their line runs once, in a call that goes unrecorded if it has always had one length."""
FLAGS = {"nan-gradient": {"nan": True}, "wrong-backward": {"verify": True}}


@pytest.fixture(autouse=True)
def brief_trace(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


def program(inside="", outside=BACKWARD, before="", rounds=ONE_LENGTH):
    inside, outside = textwrap.indent(inside, " " * 8), textwrap.indent(outside, " " * 4)
    return PROGRAM.format(inside=inside, outside=outside, before=before, rounds=rounds, late=LATE, steps=STEPS)


@pytest.mark.parametrize("name", FAULTS)
def test_it_has_its_kind_variable_and_line(name, tmp_path, one_rank):
    kind, *parts = FAULTS[name]
    flags = FLAGS.get(kind, {})
    with mock.patch.object(RepeatedCalls, "skip", lambda *given: False):
        recorded = support.watched(support.write(tmp_path, program(*parts)), **flags).findings[0]
    for rounds in (ONE_LENGTH, LENGTHS_VARY):
        path = support.write(tmp_path, program(*parts, rounds=rounds))
        found = support.watched(path, **flags).findings[0]
        line = support.line_of(path, "# returned" if kind == "wrong-backward" else "# here")
        assert (found.kind, found.fixes[0].kind) == (kind, recorded.fixes[0].kind), rounds
        if name in NOT_TRACED or (name in NOT_RECORDED and rounds == ONE_LENGTH):
            assert found.origin is None and "--trace" in " ".join(found.notes), rounds
            found = support.watched(path, trace=True).findings[0]
        else:
            assert found.names[0] == recorded.names[0], rounds
        assert found.origin.line == line, rounds


def test_every_kind_has_a_case():
    """A new kind needs an entry in FAULTS."""
    of_updates = {kind for kind, programs in updates.FAULTY.items() if "starting late" in programs}
    assert {fault[0] for fault in FAULTS.values()} | of_updates == set(KINDS) - {"diverged-replicas"}


def test_a_line_that_was_not_recorded_is_marked_as_inferred(watched):
    assert watched(program(*FAULTS["a conversion"][1:])).findings[0].evidence == "inferred"


def test_a_value_whose_line_was_not_seen_still_has_its_name(watched):
    (finding,) = watched(program(*FAULTS["a value that one step computes"][1:])).findings
    assert (finding.origin, finding.names[0]) == (None, "self.bonus")


@pytest.mark.parametrize(
    "clearing",
    [
        "if late and step % 20:\n    optimizer.zero_grad()",
        "if late:\n    net.head.bias.data -= 0.01 * net.head.bias.grad\n    optimizer.zero_grad()",
    ],
    ids=["skipped batches", "updates by hand"],
)
def test_steps_that_are_empty_on_purpose_are_no_fault(clearing, watched):
    assert watched(program(outside=f"{BACKWARD}\n{clearing}")).findings == []


@pytest.mark.parametrize(
    "inside", ["", "if late:\n    hidden = hidden * 2", "hidden = hidden.sin() if step % 7 else hidden.cos()"]
)
def test_a_correct_loop_is_quiet(inside, watched):
    assert watched(program(inside)).findings == []


def walked_steps(steps):
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        history = current.session().history
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
    return [call.step for call in history.calls if call.was_walked]


def test_a_run_that_is_over_its_budget_keeps_only_its_first_and_its_routine_walks(monkeypatch):
    assert {6, 12, 24} < set(walked_steps(30))
    monkeypatch.setattr(budget, "FREE_WORK", 0)
    monkeypatch.setattr(budget, "SHARE_OF_RUN", 0)
    first, routine = walked_steps(100), walked_steps(500)[3:]
    assert first == [1, 2, 3]
    assert len(routine) == 4 and routine[-1] > 360


@pytest.mark.parametrize("name", ["a term that is cut", "gradients that are cleared too soon", "a list that grows"])
def test_a_late_fault_is_found_with_no_budget(name, watched, monkeypatch):
    monkeypatch.setattr(budget, "FREE_WORK", 0)
    monkeypatch.setattr(budget, "SHARE_OF_RUN", 0)
    kind, *parts = FAULTS[name]
    assert watched(program(*parts)).kinds[0] == kind
