"""Calls, cuts and values that are near a fault or look like one, and must not get the blame."""

from types import SimpleNamespace

import pytest

from events import Run, Seen, at, standing
from gradsan.kinds import registry
from gradsan.kinds.modified_in_place.deciding import ModifiedSave, retained_graph
from gradsan.model.events import Cut
from gradsan.model.failures import Detached, Failure, KeptValue, Overwrite, UnusedInput
from gradsan.model.holder import Holder, Part
from gradsan.model.leaves import LeafState, StaleNodes


def detector(kind):
    return registry.load(kind)()


def test_the_operand_beside_an_overwritten_mask_is_not_named(watched):
    (finding,) = watched("""
        mask = torch.ones(2)
        hidden = nn.Linear(2, 2)(torch.ones(2))
        masked = hidden * mask
        mask.zero_()
        masked.sum().backward()
    """).findings
    assert finding.names == ["mask"]


EARLIER_CALLS = {
    "an unwalked call of an earlier step that retains": ({}, True),
    "a walked one, which would have marked the node": ({"leaves": frozenset()}, False),
    "one of the same step": ({"step": 2}, False),
    "one that frees": ({"retains": False}, False),
    "one with create_graph, which has to retain": ({"creates": True}, False),
}


@pytest.mark.parametrize("name", EARLIER_CALLS)
def test_which_earlier_call_makes_an_overwritten_weight_the_fault_of_retain_graph(name):
    traits, is_blamed = EARLIER_CALLS[name]
    run = Run()
    saver = run.op("Mm", 1, run.leaf(), saves=True)
    saver.saves[0].is_parameter = True
    earlier = run.begin(2, saver, retains=True).call
    for trait, value in {"leaves": None, **traits}.items():
        setattr(earlier, trait, value)
    run.next_step()
    scene = run.begin(3, saver)
    modified = ModifiedSave(scene, Overwrite(scene.call), saver, saver.saves[0])
    assert (retained_graph(modified) is not None) == is_blamed


def test_a_cut_of_a_bare_weight_is_not_taken_for_logging(watched, line):
    (finding,) = watched("""
        weight = nn.Parameter(torch.ones(2))
        weight.pow(2).sum().backward()
        values = weight.detach().numpy()  # here
        torch.tensor(values * 2).sum().backward()
    """).findings
    assert (finding.kind, finding.origin.line) == ("no-graph", line("# here"))


@pytest.mark.parametrize(
    ("reason", "caller", "is_a_cache"),
    [
        pytest.param("no-grad", 8, True, id="an evaluation has filled it"),
        pytest.param("no-grad", 7, False, id="the training itself has switched grad mode off"),
        pytest.param("discrete", 8, False, id="grad mode was on"),
    ],
)
def test_an_attribute_without_a_graph_is_not_always_a_cache_to_empty(reason, caller, is_a_cache):
    run = Run()
    run.history.last_made[at(1) + at(7)] = 0
    cut = Cut(at(1) + at(caller), reason, "forward", frozenset({run.leaf().index}))
    kept = KeptValue(Holder("model", (Part("attribute", "scores"),)), (cut,), at(1) + at(7))
    scene = run.begin(9, None)
    (finding,) = detector("no-graph").on_error(Detached(scene.call, (cut,), kept=[kept]), Seen.of(scene))
    assert (finding.fixes[0].kind == "reset") == is_a_cache


def test_a_slice_taken_too_late_is_blamed_and_not_a_detach_of_the_same_points():
    run = Run()
    points = run.leaf(None)
    scale = Cut(at(1), "detach", "detach", frozenset({points.index}))
    scene = run.begin(4, run.op("Mul", 2, points, None, cuts=(scale,)), accumulates=False)
    failure = UnusedInput(scene.call, 99, [Holder("column")], at(3), leaves=scale.leaves)
    (finding,) = detector("no-graph").on_error(failure, Seen.of(scene))
    assert finding.origin.line == 3


NON_LEAVES = {
    "a weight that an update has replaced": (
        """
        first = w = torch.ones(2, requires_grad=True)
        w.pow(2).sum().backward()
        w = w - 0.1 * w.grad
        """,
        "Update `w` in place",
    ),
    "a value far from its only leaf": (
        """
        w = torch.ones(2, requires_grad=True)
        for _ in range(10):
            w = w.tanh()
        """,
        "To look at its gradient",
    ),
}


@pytest.mark.parametrize("name", NON_LEAVES)
def test_not_every_non_leaf_was_meant_to_be_made_a_leaf(name, watched):
    source, advice = NON_LEAVES[name]
    (finding,) = watched(source + "w.exp().sum().backward()\n        w.grad").findings
    assert finding.fixes[0].summary.startswith(advice)


@pytest.mark.parametrize(
    ("excuse", "reported"), [(None, 1), ("create_graph", 0), ("no line of the user's", 0), ("an error", 0)]
)
def test_retaining_in_vain_is_excused_by(excuse, reported):
    run, needless_retain, verdicts = Run(), detector("needless-retain"), []
    weight = run.leaf()
    for _ in range(20):
        scene = run.begin(2, run.op("Exp", 1, weight, saves=True), retains=True, creates=excuse == "create_graph")
        if excuse == "no line of the user's":
            scene.call.stack = ()
        verdicts += needless_retain.on_backward(scene.call, Seen.of(scene))
    if excuse == "an error":
        needless_retain.on_error(Failure(scene.call), Seen.of(scene))
    assert len(standing(verdicts)) == reported


def stale_findings(values, library=None):
    run = Run()
    weight = run.leaf()
    nodes = [run.op("Cat", line, weight, held=f"value{line}") for line in range(1, values + 1)]
    earlier = run.backward(99, run.op("Mv", 98, *nodes))
    run.next_step()
    scene = run.begin(99, run.op("Mv", 98, *nodes), library=library)
    stale = [StaleNodes(earlier, [node.index for node in nodes], [weight.index])]
    return standing(detector("stale-graph").on_backward(scene.call, Seen.of(scene, stale=stale)))


def test_pytorchs_own_checks_may_move_the_inputs_of_a_graph_that_they_keep():
    assert stale_findings(1, library="torch.autograd.gradcheck") == []


def test_a_whole_forward_pass_that_is_stale_does_not_get_a_finding_for_each_line():
    assert 1 < len(stale_findings(50)) < 20


@pytest.mark.parametrize(("answer", "reported"), [(False, 1), (None, 0)])
def test_a_flat_op_is_not_reported_if_the_gpu_never_says_whether_the_gradient_is_zero(answer, reported):
    run, zero_gradient, verdicts = Run(), detector("zero-gradient"), []
    weight = run.leaf()
    for _ in range(3):
        rounded = run.op("Round", 1, weight)
        scene = run.begin(2, rounded, flat=frozenset({rounded.sequence}))
        seen = Seen.of(scene, states={weight.index: LeafState(weight.index, optimizers=frozenset({0}))})
        seen.has_gradient = lambda leaves: SimpleNamespace(value=answer)
        verdicts += zero_gradient.after_backward(scene.call, seen)
        run.next_step()
    assert len(standing(verdicts)) == reported
