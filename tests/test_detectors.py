"""Each detector decides on events alone: here there is no program, no source and no tensor."""

from types import SimpleNamespace

import pytest

from events import Run, Seen, at, standing, told
from gradsan.kinds import registry
from gradsan.model.events import (
    Constant,
    CustomFunction,
    Cut,
    Mismatch,
    NonFinite,
    OptimizerBuilt,
    ParameterMade,
    RegionOp,
    Replica,
    Write,
    WrongGradient,
    ZeroGrad,
)
from gradsan.model.failures import Detached, FreedGraph, Overwrite, Refused, Suspect, Unreduced, UnusedInput
from gradsan.model.graph import Graph, State
from gradsan.model.held import HeldGraphs
from gradsan.model.holder import Holder, Part
from gradsan.model.leaves import Gradient, LeafState, NonLeafGradRead, Owner, Place, StaleNodes


def detector(kind):
    return registry.load(kind)()


def second_backward(scene):
    kinds = ("carried-state", "computed-once", "shared-graph")
    return told(one for kind in kinds for one in detector(kind).on_error(FreedGraph(scene.call), Seen.of(scene)))


def test_a_value_that_each_step_makes_from_the_last_is_a_carried_state():
    run = Run()
    weight = run.leaf()
    state = run.op("Tanh", 3, weight, saves=True, held="state")
    run.backward(5, run.op("Sum", 4, state))
    run.update(6)
    run.next_step()
    following = run.op("Tanh", 3, weight, state, saves=True)
    assert second_backward(run.begin(5, run.op("Sum", 4, following))) == [("carried-state", "state", 3, "detach")]


@pytest.mark.parametrize(("optimizer", "fix"), [(0, "recompute"), (None, "detach")])
def test_a_value_made_once_is_recomputed_only_if_its_source_trains(optimizer, fix):
    run = Run()
    weight, once = run.leaf(), run.op("Exp", 1, run.leaf(optimizer), saves=True, held="once")
    run.backward(5, run.op("Mv", 4, weight, once))
    run.update(6)
    run.next_step()
    assert second_backward(run.begin(5, run.op("Mv", 4, weight, once))) == [("computed-once", "once", 1, fix)]


@pytest.mark.parametrize(("cleared", "fix"), [(True, "detach"), (False, "sum")])
def test_two_optimizers_call_for_detach_only_if_the_first_gradient_is_thrown_away(cleared, fix):
    run = Run()
    encoder, decoder = run.leaf(0), run.leaf(1)
    code = run.op("Tanh", 1, encoder, saves=True, held="code")
    first, second = run.op("Mm", 2, code, decoder), run.op("Norm", 3, code)
    first.shape = second.shape = ()
    run.backward(4, first)
    if cleared:
        run.note(ZeroGrad(at(5), frozenset({encoder.index})))
    assert second_backward(run.begin(6, second)) == [("shared-graph", "code", 1, fix)]


@pytest.mark.parametrize(("storage_offset", "through_data", "line"), [(0, False, 2), (1, False, None), (0, True, None)])
def test_the_write_is_the_traced_one_that_pytorch_can_notice(storage_offset, through_data, line):
    run = Run()
    saver = run.op("Sigmoid", 1, run.leaf(), saves=True)
    (save,), loss = saver.saves, run.op("Sum", 3, saver)
    save.state = State.MODIFIED
    run.note(Write(at(2), "add_", save.storage + storage_offset, through_data=through_data))
    scene = run.begin(4, loss)
    failure = Overwrite(scene.call, saver, save, [Holder("gate")])
    (finding,) = detector("modified-in-place").on_error(failure, Seen.of(scene))
    observed = finding.origin.line if finding.evidence == "observed" else None
    assert (finding.names[0], observed, finding.fixes[0].kind) == ("gate", line, "out-of-place")


def test_a_weight_is_overwritten_by_the_step_of_its_own_optimizer():
    run = Run()
    saver = run.op("Mm", 1, run.leaf(1), saves=True)
    (save,) = saver.saves
    save.state, save.is_parameter = State.MODIFIED, True
    run.update(2, optimizer=0)
    run.update(3, optimizer=1)
    scene = run.begin(4, saver)
    failure = Overwrite(scene.call, saver, save, [Holder("weight")], optimizers=frozenset({1}))
    found = detector("modified-in-place").on_error(failure, Seen.of(scene))
    assert told(found) == [("modified-in-place", "weight", 3, "reorder")]


def test_of_two_cuts_the_one_from_the_weights_that_are_to_train_is_blamed():
    run = Run()
    critic, generator = run.leaf(0), run.leaf(1)
    cuts = [Cut(at(line), "detach", "detach", frozenset({leaf.index})) for line, leaf in [(1, critic), (2, generator)]]
    run.note(ZeroGrad(at(3), frozenset({generator.index})))
    scene = run.begin(4, None)
    (finding,) = detector("no-graph").on_error(Detached(scene.call, tuple(cuts)), Seen.of(scene))
    assert (finding.origin.line, finding.evidence) == (2, "observed")


@pytest.mark.parametrize("traced", [False, True])
def test_a_cut_that_was_not_seen_is_not_made_up(traced):
    scene = Run().begin(4, None, traced=traced)
    (finding,) = detector("no-graph").on_error(Detached(scene.call), Seen.of(scene))
    assert (finding.origin, any("--trace" in note for note in finding.notes)) == (None, not traced)


def test_an_input_that_was_made_beside_the_output_is_blamed_where_it_was_made():
    run = Run()
    points = run.leaf(None)
    scene = run.begin(3, run.op("Sin", 1, points), accumulates=False)
    failure = UnusedInput(scene.call, 99, [Holder("column")], at(2), leaves=frozenset({points.index}))
    assert told(detector("no-graph").on_error(failure, Seen.of(scene))) == [("no-graph", "column", 2, "reconnect")]


def test_a_nan_is_placed_at_the_node_that_made_it():
    run = Run()
    root = run.op("Sqrt", 1, run.leaf(), saves=True)
    scene = run.begin(3, run.op("Sum", 2, root))
    event = NonFinite(scene.call, root.index, "inf", ["result = 0"])
    found = list(detector("nan-gradient").on_event(event, Seen.of(scene)))
    assert told(found) == [("nan-gradient", None, 1, "guard")] and "result = 0" in found[0].events[0].remark


@pytest.mark.parametrize(("steps", "bounded", "leaks"), [(60, False, True), (30, False, False), (60, True, False)])
def test_a_list_leaks_if_it_has_no_bound_and_holds_many_steps(steps, bounded, leaks):
    run, leak, verdicts, losses = Run(), detector("graph-leak"), [], []
    weight, holders = run.leaf(), [Holder("losses", (Part("index", "0", "list", steps, bounded=bounded),))]
    keeper = SimpleNamespace(name="losses", holders=holders, size=steps, steps=lambda: len(losses))
    keeper.find_store = lambda: run.history.stores.update(losses=at(3)[0])
    keeper.graphs = lambda rounds: HeldGraphs(Graph(run.graph.nodes, [loss.index for loss in losses]), holders, rounds)
    for _ in range(steps):
        losses.append(run.op("Sum", 1, weight))
        scene = run.begin(2, losses[-1])
        verdicts += leak.on_backward(scene.call, Seen.of(scene, holding=[keeper], steps_alive=len(losses)))
        run.finish(scene)
        run.next_step()
    assert told(verdicts) == [("graph-leak", "losses", 3, "detach")] * leaks


@pytest.mark.parametrize("changed", [False, True])
def test_each_value_that_runs_again_is_stale_if_its_leaves_changed(changed):
    run = Run()
    weight = run.leaf()
    values = [run.op("Cat", line, weight, held=name) for line, name in [(1, "table"), (2, "mask")]]
    earlier = run.backward(5, run.op("Mv", 4, *values))
    run.update(6)
    run.next_step()
    scene = run.begin(5, run.op("Mv", 4, *values))
    stale = [StaleNodes(earlier, [value.index for value in values], [weight.index])] * changed
    found = told(detector("stale-graph").on_backward(scene.call, Seen.of(scene, stale=stale)))
    assert found == [("stale-graph", "table", 1, "recompute"), ("stale-graph", "mask", 2, "recompute")] * changed


@pytest.mark.parametrize(("op", "is_a_term"), [("Add", True), ("Mm", False)])
def test_a_gradient_is_constant_as_a_term_and_not_as_an_input(op, is_a_term):
    run = Run()
    weight = run.leaf()
    producer = run.backward(2, run.op("Mm", 1, weight), accumulates=False)
    slope = run.note(Cut(at(2), "gradient", "grad()", producer.depends, call=producer))
    scene = run.begin(4, run.op(op, 3, run.op("T", 3, weight), None, cuts=(slope,)))
    found = told(detector("constant-gradient").after_backward(scene.call, Seen.of(scene)), Seen.of(scene))
    assert found == [("constant-gradient", None, 2, "create-graph")] * is_a_term


@pytest.mark.parametrize(("leaf_is_held", "fix"), [(True, "retain-grad"), (False, "make-leaf")])
def test_a_non_leaf_was_meant_as_one_if_its_leaf_is_out_of_reach(leaf_is_held, fix):
    run = Run()
    leaf = run.leaf(None)
    leaf.holders, run.graph.roots = (Holder("x"),) * leaf_is_held, [run.op("Mul", 1, leaf, None).index]
    found = detector("non-leaf-grad").on_event(NonLeafGradRead(at(2)[0], run.graph), Seen(run.history))
    assert told(found) == [("non-leaf-grad", None, 1, fix)]


@pytest.mark.parametrize(
    ("first_change", "in_eval_mode", "reported"), [(None, False, True), (None, True, False), (25, False, False)]
)
def test_a_layer_in_no_optimizer_is_untrained_unless_it_is_fixed_or_changes_later(first_change, in_eval_mode, reported):
    run, untrained, verdicts = Run(), detector("untrained-parameter"), []
    body, head = run.leaf(), run.leaf(None)
    run.history.optimizers[0] = OptimizerBuilt(at(3), parameters_made=2)
    run.history.parameters[head.index] = ParameterMade(head.index, at(2), 1)

    def home(name, identity, is_fixed):
        owners = Owner(identity, "module", is_fixed), Owner(identity + 1, "tensor")
        return Place(Holder(name, (Part("attribute", "weight", "module"),)), owners)

    homes = {body.index: home("body", 100, False), head.index: home("head", 200, in_eval_mode)}
    for step in range(1, 31):
        scene = run.begin(6, run.op("Mm", 5, run.op("Mm", 4, body), head))
        states = {
            body.index: LeafState(body.index, optimizers=frozenset({0}), first_step=1, changed=step > 1),
            head.index: LeafState(head.index, first_step=1, changed=step >= (first_change or 99)),
        }
        verdicts += untrained.after_backward(run.finish(scene), Seen.of(scene, states=states, homes=homes))
        run.update(7)
        run.next_step()
    assert told(verdicts, Seen.of(scene, states=states)) == [("untrained-parameter", "head", 2, "register")] * reported


@pytest.mark.parametrize(("steps", "used_again", "reported"), [(20, False, 1), (5, False, 0), (20, True, 0)])
def test_a_retained_graph_is_needless_until_one_is_used_again(steps, used_again, reported):
    run, needless, verdicts = Run(), detector("needless-retain"), []
    weight = run.leaf()
    for _ in range(steps):
        scene = run.begin(2, loss := run.op("Exp", 1, weight, saves=True), retains=True)
        verdicts += needless.on_backward(scene.call, Seen.of(scene))
        run.finish(scene)
        run.next_step()
    if used_again:
        scene = run.begin(4, run.op("Sum", 3, loss))
        verdicts += needless.on_backward(scene.call, Seen.of(scene))
    assert [(one.origin.line, one.figures) for one in standing(verdicts)] == [(2, {"bytes": 8})] * reported


@pytest.mark.parametrize("has_twin", [False, True])
def test_a_detached_term_is_cut_unless_it_cancels_a_live_twin(has_twin):
    run = Run()
    weight = run.leaf()
    error, penalty = run.op("MseLoss", 1, weight), run.op("Norm", 2, weight)
    cut = Cut(at(3), "detach", "detach", frozenset({weight.index}), terms=frozenset({penalty.sequence}))
    loss = run.op("Sub", 4, penalty if has_twin else error, None, cuts=(run.note(cut),))
    run.note(Constant(at(4), loss.sequence, (cut,)))
    scene = run.begin(5, loss)
    found = told(detector("cut-term").after_backward(scene.call, Seen.of(scene)))
    assert found == [("cut-term", None, 3, "reconnect")] * (not has_twin)


@pytest.mark.parametrize("has_other_way", [False, True])
def test_a_flat_op_matters_only_if_it_is_the_only_way(has_other_way):
    run, flat, verdicts = Run(), detector("zero-gradient"), []
    weight = run.leaf()
    for _ in range(3):
        rounded = run.op("Round", 1, weight)
        loss = run.op("Mul", 2, rounded, weight if has_other_way else None)
        scene = run.begin(3, loss, flat=frozenset({rounded.sequence}))
        states = {weight.index: LeafState(weight.index, optimizers=frozenset({0}))}
        verdicts += flat.after_backward(scene.call, Seen.of(scene, states=states))
        run.next_step()
    assert told(verdicts) == [("zero-gradient", None, 1, "reconnect")] * (not has_other_way)


@pytest.mark.parametrize(
    ("order", "found"),
    [("clear fill step", None), ("fill step", (2, "zero-grad")), ("fill clear step", (2, "reorder"))],
)
def test_the_order_of_clearing_filling_and_stepping(order, found):
    run, steps, verdicts = Run(), detector("step-order"), []
    weight, owners = run.leaf(), frozenset({0})
    seen = Seen(run.history, grads={weight.index: Gradient(owners, None)})
    for _ in range(4):
        for line, action in enumerate(order.split(), 1):
            if action == "fill":
                call = run.backward(line, run.op("Sum", line, weight))
                verdicts += steps.on_backward(call, seen)
                seen.grads[weight.index] = Gradient(owners, (1, call.index))
                verdicts += steps.after_backward(call, seen)
            elif action == "clear":
                seen.grads[weight.index] = Gradient(owners, None)
                verdicts += steps.on_event(run.note(ZeroGrad(at(line), frozenset({weight.index}))), seen)
            else:
                verdicts += steps.on_event(run.update(line), seen)
        run.next_step()
    assert [one[2:] for one in told(verdicts)] == [found] * bool(found)


def test_a_refusal_is_about_the_tensor_that_the_library_had_at_hand():
    suspects = [Suspect([Holder("loss")], at(1)), Suspect([Holder("cache")], at(2), is_operand=True)]
    found = detector("forbidden-operation").on_error(Refused(at(3), "deepcopy", suspects), Seen(Run().history))
    assert told(found) == [("forbidden-operation", "cache", 2, "detach")]


def test_a_mismatch_shows_the_ops_of_both_runs():
    mismatch = Mismatch(at(9), RegionOp("Exp", at(1)[0], "[2]"), RegionOp("Add", at(2)[0], "[2]"))
    (finding,) = detector("checkpoint-mismatch").on_event(mismatch, Seen(Run().history))
    assert (finding.origin.line, [one.site.line for one in finding.events]) == (1, [9, 1, 2])


def test_a_parameter_that_never_ran_is_blamed_where_it_was_made():
    run = Run()
    run.history.parameters[7] = ParameterMade(7, at(1), 0)
    run.backward(3, run.op("Sum", 2, run.leaf()))
    failure = Unreduced(at(2), Replica(0, at(4), {7: "spare.weight"}, 1, 2), [7])
    found = detector("unreduced-parameter").on_error(failure, Seen(run.history))
    assert told(found) == [("unreduced-parameter", "spare.weight", 1, "reconnect")]


@pytest.mark.parametrize(("returns", "evidence"), [(at(5), None), (at(3) + at(5), "inferred")])
def test_which_of_several_returns_gave_a_wrong_gradient_is_not_known(returns, evidence):
    wrong = WrongGradient(CustomFunction("Cube", ("x",), returns), at(9), 0, 1.0, 3.0, 2 / 3)
    (finding,) = detector("wrong-backward").on_event(wrong, Seen(Run().history))
    assert (finding.origin.line, finding.evidence, "`x` that is off by 67%" in finding.message) == (5, evidence, True)
