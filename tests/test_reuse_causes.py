"""Programs that go through a graph twice and differ in one detail, which decides the kind, the name or the fix."""

import importlib
import textwrap
from unittest import mock

import pytest

import gradsan
import support
from events import Run, Seen, at
from gradsan.kinds import registry
from gradsan.model.failures import FreedGraph
from gradsan.model.history import REMEMBERED

SETUP = """
from torch.autograd import grad
net, head = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1)
opt = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.1)
x, weight = torch.ones(3), net[0].weight
def train(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
CARRIED = {
    "a list of outputs whose shapes differ is no cache": """
        outputs = [x]
        for rows in range(1, 4):
            outputs.append(net(torch.ones(rows, 3)))
            train(head(outputs[-1]).sum() + outputs[-2].pow(2).sum())
    """,
    "layers that are updated one after the other are steps": """
        layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
        opt = torch.optim.SGD(layers.parameters(), lr=0.1)
        for layer in layers:
            x = layer(x).tanh()
            train(x.sum())
    """,
    "the loss of the step before is a state, and no sum to be emptied": """
        previous = 0
        for _ in range(3):
            loss = net(x).sum()
            train(loss - 0.1 * previous)
            previous = loss
    """,
    "what the failing call itself frees does not count, in a step that is not walked": """
        for step in range(60):
            x = net(x if step == 41 else x.detach())
            train(x.pow(2).sum())
    """,
}
CONSTANT = {
    "features of a network in no optimizer, under gradient accumulation": """
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        features = net(x)
        for _ in range(3):
            head(features).sum().backward()
    """,
    "a teacher's output, though one line has built both optimizers": """
        teacher_opt, opt = (torch.optim.SGD(model.parameters(), lr=0.1) for model in (net, head))
        target = net(x)
        for _ in range(3):
            train((head(x) - target).pow(2).sum())
    """,
}
TO_RECOMPUTE = {
    "the first loss of a list is no state, though its line runs again": """
        terms = []
        for _ in range(3):
            terms.append(net(x).sum())
            train(terms[0])
    """,
    "a distribution that stops being rebuilt late in the run": """
        chances = nn.Parameter(torch.full((3,), 0.3))
        opt = torch.optim.SGD([chances], lr=0.001)
        for step in range(40):
            if step < 30:
                dist = torch.distributions.Bernoulli(probs=chances)
            train(dist.log_prob(x).sum())
    """,
    "clearing the gradients begins a step, though the update is skipped": """
        features = net(x)
        for step in range(3):
            opt.zero_grad()
            head(features).sum().backward()
            if step:
                opt.step()
    """,
    "each call of an L-BFGS closure is a step": """
        opt = torch.optim.LBFGS([*net.parameters(), *head.parameters()])
        features = net(x)
        def closure():
            loss = head(features).pow(2).sum()
            loss.backward()
            return loss
        opt.step(closure)
    """,
    "a penalty that is added to another network's output is no factor": """
        penalty = weight.exp().sum()
        for _ in range(3):
            train((head(x) + penalty).sum() + net(x).sum())
    """,
    "a norm that scales the output of its own weights is no advantage": """
        norm = weight.exp().sum()
        for _ in range(3):
            train((net(x) * norm).sum())
    """,
}
TO_SUM = {
    "a second loss that is made after the first call": """
        y = net(x)
        y.sum().backward()
        y.pow(2).sum().backward()
    """,
    "a forward pass that runs again with no update is in the same step": """
        views = []
        for view in range(2):
            views.append(net(x + view))
            if view == 0:
                views[0].sum().backward()
        (views[0] * views[1]).sum().backward()
    """,
}
TO_RETAIN = {
    "a loop of grad() calls with no optimizer": """
        y = x.requires_grad_().exp()
        for i in range(3):
            grad(y[i].pow(2), x)
    """,
    "rows of a Jacobian with no optimizer": """
        y = x.requires_grad_().exp()
        for i in range(3):
            y[i].backward()
    """,
    "one loss twice": """
        loss = net(x).sum()
        loss.backward()
        loss.backward()
    """,
    "grad() of a multiple of the first loss": """
        loss = net(x).sum()
        loss.backward()
        grad(2 * loss, weight)
    """,
    "gradients that are cleared between the calls": """
        y = net(x)
        y.sum().backward()
        opt.zero_grad()
        y.pow(2).sum().backward()
    """,
    "a head that is updated between the calls, on a network in no optimizer": """
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        y = net(x)
        head(y).sum().backward()
        opt.step()
        y.pow(2).sum().backward()
    """,
    "a derivative by the input, and then one by a weight": """
        y = net(x.requires_grad_()).sum()
        grad(y, x)
        grad(y, weight)
    """,
    "a derivative by a weight, and then one by the input": """
        y = net(x.requires_grad_()).sum()
        grad(y, weight)
        grad(y, x)
    """,
}
TO_CREATE = {
    "two derivatives of which only the second has create_graph": """
        y = x.requires_grad_().exp().sum()
        grad(y, x)
        grad(y, x, create_graph=True)
    """,
}
ANSWERS = {
    "carried-state detach": CARRIED,
    "computed-once detach": CONSTANT,
    "computed-once recompute": TO_RECOMPUTE,
    "shared-graph sum": TO_SUM,
    "shared-graph retain": TO_RETAIN,
    "shared-graph create-graph": TO_CREATE,
}


def answer(finding):
    return f"{finding.kind} {finding.fixes[0].kind}"


@pytest.fixture
def finding_of(watched):
    return lambda source: watched(SETUP + textwrap.dedent(source)).findings[0]


@pytest.mark.parametrize(("expected", "name"), [(key, name) for key, table in ANSWERS.items() for name in table])
def test_kind_and_first_fix(expected, name, finding_of):
    assert answer(finding_of(ANSWERS[expected][name])) == expected


def test_a_loss_that_is_part_of_the_next_is_counted_twice(finding_of):
    finding = finding_of("""
        first = net(x).sum()
        first.backward()
        (first + head(x).sum()).backward()
    """)
    assert finding.fixes[0].summary.startswith("Remove the backward()")


@pytest.mark.parametrize(
    "harmless",
    ["head.weight + 1", "Through.apply(head.weight)"],
    ids=["it saves nothing", "its backward never reads what it saved"],
)
def test_an_old_value_that_can_run_again_is_not_blamed(harmless, finding_of):
    finding = finding_of(f"""
        class Through(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                ctx.save_for_backward(value)
                return value.round()
            @staticmethod
            def backward(ctx, gradient):
                return gradient
        penalty = weight.exp().sum()
        harmless = {harmless}
        for _ in range(3):
            train(penalty + harmless.sum())
    """)
    assert (finding.names, finding.notes) == (["penalty"], [])


def test_a_state_that_another_method_reads_only_before_its_store_is_detached_there(finding_of):
    finding = finding_of("""
        class Cell:
            def __init__(self):
                self.state = x
            def recall(self):
                return 0.5 * self.state
            def step(self):
                out = net(self.recall())
                self.state = out
                return out
        cell = Cell()
        for _ in range(3):
            train(cell.step().sum())
    """)
    assert "+ self.state = out.detach()" in finding.fixes[0].patches[0].preview


def test_a_value_with_many_names_is_given_a_few(finding_of):
    aliases = " = ".join(f"alias{number}" for number in range(20))
    finding = finding_of(f"{aliases} = net(x).sum()\nalias0.backward()\nalias0.backward()")
    assert 1 < len(finding.names) < 10


UNWATCHED = {
    "a value above the loop of the same function is made once": (
        """
        def main():
            penalty = weight.exp().sum()
            for _ in range(3):
                (net(x).sum() + penalty).backward()
        main()
        """,
        "computed-once",
    ),
    "the variable of a loop is no state": (
        """
        for output in net(x):
            output.backward()
        """,
        "shared-graph",
    ),
    "a parameter that its function assigns to is no state": (
        """
        def encode(h):
            h = net(h)
            return h
        h = encode(x)
        for i in range(3):
            h[i].backward()
        """,
        "shared-graph",
    ),
}


@pytest.mark.parametrize("name", UNWATCHED)
def test_the_kind_when_nothing_was_watching(name, tmp_path):
    source, kind = UNWATCHED[name]
    error, _ = support.execute(support.write(tmp_path, SETUP + textwrap.dedent(source)))
    assert [finding.kind for finding in gradsan.diagnose(error)] == [kind]


def diagnosis(scene):
    detectors = [registry.load(kind)() for kind in ("carried-state", "computed-once", "shared-graph")]
    (finding,) = [one for each in detectors for one in each.on_error(FreedGraph(scene.call), Seen.of(scene))]
    return finding


def unwalked_backward(run, line, loss, **options):
    """It frees the nodes, and leaves no mark on them."""
    call = run.backward(line, loss, **options)
    call.leaves = None
    for node in run.graph.nodes:
        if node.ran_in is call:
            node.ran_in = None


@pytest.mark.parametrize("bystander", ["walked", "retaining"])
def test_a_call_that_cannot_have_freed_the_value_is_not_said_to_have(bystander):
    run = Run()
    value, unrelated = run.op("Exp", 1, run.leaf(), saves=True), run.op("Sum", 2, run.leaf())
    if bystander == "walked":
        run.backward(3, unrelated)
    else:
        unwalked_backward(run, 3, unrelated, retains=True)
    unwalked_backward(run, 4, run.op("Sum", 4, value))
    assert diagnosis(run.begin(5, run.op("Mean", 5, value))).trigger.line == 4


def test_a_value_freed_too_long_ago_is_put_down_to_the_line_that_usually_frees_it():
    run = Run()
    value = run.op("Exp", 1, run.leaf(), saves=True)
    unwalked_backward(run, 2, run.op("Sum", 2, value))
    run.history.freers[value.site] = at(2)
    other = run.op("Sum", 8, run.leaf())
    for _ in range(REMEMBERED + 10):
        unwalked_backward(run, 9, other)
    assert diagnosis(run.begin(3, run.op("Mean", 3, value))).trigger.line == 2


def test_each_freed_node_is_compared_with_only_some_of_a_long_history(monkeypatch):
    second_backward = importlib.import_module("gradsan.kinds.common.second_backward.deciding")
    comparisons = mock.Mock(wraps=second_backward._may_have_freed)
    monkeypatch.setattr(second_backward, "_may_have_freed", comparisons)
    run = Run()
    value = run.op("Exp", 1, run.leaf(), saves=True)
    for _ in range(500):
        unwalked_backward(run, 2, value)
    assert diagnosis(run.begin(3, value)).trigger.line == 2
    assert comparisons.call_count < 100


@pytest.mark.parametrize(("is_walked", "kind"), [(True, "carried-state"), (False, "shared-graph")])
def test_a_line_that_runs_again_shows_a_new_round_only_where_its_callers_are_known(is_walked, kind):
    run = Run()
    value = run.op("Tanh", 1, run.leaf(), saves=True)
    if is_walked:
        run.backward(2, run.op("Sum", 2, value))
    else:
        unwalked_backward(run, 2, run.op("Sum", 2, value))
    run.update(3)
    assert diagnosis(run.begin(4, run.op("Tanh", 1, value))).kind == kind


def test_the_first_turn_of_a_rare_branch_does_not_begin_a_new_loop():
    run = Run()
    weight = run.leaf()
    for _ in range(2):
        run.next_step()
        state = run.op("Tanh", 1, weight, saves=True)
        run.backward(2, run.op("Sum", 2, state))
        run.update(5)
    assert diagnosis(run.begin(4, run.op("Tanh", 1, weight, state))).kind == "carried-state"


def test_nodes_without_a_line_are_not_taken_for_rounds_of_one_line():
    run = Run()
    first = run.op("Exp", 1, run.leaf())
    run.next_step()
    value = run.op("Tanh", 2, first, saves=True)
    first.stack = value.stack = ()
    run.backward(4, run.op("Sum", 3, value))
    run.update(5)
    run.next_step()
    assert diagnosis(run.begin(4, run.op("Sum", 3, value))).kind == "computed-once"


@pytest.mark.parametrize(("second_cell", "kind"), [(1, "computed-once"), (2, "shared-graph")])
def test_steps_that_are_written_out_in_one_cell_are_not_cells_run_in_turn(second_cell, kind):
    run = Run()
    value = run.op("Exp", 1, run.leaf(), saves=True)
    run.backward(2, run.op("Sum", 2, value), cell=1)
    run.update(3)
    run.next_step()
    assert diagnosis(run.begin(4, run.op("Sum", 4, value), cell=second_cell)).kind == kind


@pytest.mark.parametrize("libraries", [("accelerate", None), (None, "accelerate")], ids=["first", "second"])
def test_a_loss_that_a_library_backpropagates_too_is_counted_twice(libraries):
    run = Run()
    loss = run.op("Exp", 1, run.leaf(), saves=True)
    run.backward(2, loss, library=libraries[0])
    finding = diagnosis(run.begin(3, loss, library=libraries[1]))
    assert finding.fixes[0].summary.startswith("Remove the backward()")


@pytest.mark.parametrize("is_updated_by_hand", [False, True])
def test_a_trunk_in_no_optimizer_is_detached_unless_it_is_updated_by_hand(is_updated_by_hand):
    run = Run()
    trunk = run.leaf(None)
    trunk.leaf.moved = is_updated_by_hand
    features = run.op("Tanh", 1, trunk, saves=True)
    run.backward(3, run.op("Mm", 2, features, run.leaf(0)))
    finding = diagnosis(run.begin(5, run.op("Mm", 4, features, run.leaf(1))))
    assert (finding.fixes[0].kind == "detach") != is_updated_by_hand
