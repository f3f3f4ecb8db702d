"""Detectors run inside the training loop, so they ask no costly question whose answer cannot matter."""

import gc

import pytest
from asked import Asked

from events import Run, Seen, at
from gradsan.kinds import registry
from gradsan.kinds.cut_term.deciding import Term
from gradsan.model.events import Constant, Cut, OptimizerBuilt
from gradsan.model.leaves import LeafState, StaleNodes


def detector(kind):
    return registry.load(kind)()


def test_a_healthy_step_costs_cut_term_no_look_at_its_graph_or_its_weights():
    run, cut_term = Run(), detector("cut-term")
    scene = run.begin(2, run.op("Sum", 1, run.leaf()))
    seen = Asked(Seen.of(scene))
    assert [*cut_term.after_backward(scene.call, seen), *cut_term.on_event(run.update(3), seen)] == []
    assert seen.times["scene"] == seen.times["leaves"] == 0


def steps_with_a_detached_term(run, cut_term, steps):
    weight, verdicts = run.leaf(), []
    for _ in range(steps):
        cut = run.note(Cut(at(1), "detach", "detach", frozenset({weight.index})))
        loss = run.op("Add", 2, weight, None, cuts=(cut,))
        run.note(Constant(at(2), loss.sequence, (cut,)))
        scene = run.begin(3, loss)
        verdicts += cut_term.after_backward(scene.call, Seen.of(scene))
        run.next_step()
    return verdicts


def test_a_cut_term_is_explained_once():
    assert len(steps_with_a_detached_term(Run(), detector("cut-term"), 5)) == 1


def test_cut_terms_do_not_pile_up_while_the_optimizer_never_steps():
    run, cut_term = Run(), detector("cut-term")
    run.history.optimizers[0] = OptimizerBuilt(at(9))
    steps_with_a_detached_term(run, cut_term, 500)
    assert sum(type(value) is Term for value in gc.get_objects()) < 250


def test_a_harmless_gradient_is_not_judged_again_in_every_step():
    run, constant_gradient, seen, snapshots = Run(), detector("constant-gradient"), Asked(), []
    weight = run.leaf()
    for _ in range(5):
        producer = run.backward(2, run.op("Mm", 1, weight), accumulates=False)
        slope = Cut(at(2), "gradient", "grad()", producer.depends, call=producer)
        scene = run.begin(4, run.op("Mm", 3, weight, None, cuts=(slope,)))
        assert list(constant_gradient.after_backward(scene.call, seen(Seen.of(scene)))) == []
        snapshots.append(seen.times["scene"])
        run.next_step()
    assert snapshots[-1] == snapshots[0]


def test_a_flat_op_before_a_fixed_network_is_judged_once():
    run, zero_gradient, seen = Run(), detector("zero-gradient"), Asked()
    weight = run.leaf(None)
    for _ in range(10):
        rounded = run.op("Round", 1, weight)
        scene = run.begin(2, rounded, flat=frozenset({rounded.sequence}))
        states = {weight.index: LeafState(weight.index, is_parameter=False)}
        assert list(zero_gradient.after_backward(scene.call, seen(Seen.of(scene, states=states)))) == []
        run.next_step()
    assert seen.times["leaves"] == 1


def test_of_a_first_step_with_very_many_calls_only_a_few_are_measured():
    run, shared_graph, seen = Run(), detector("shared-graph"), Asked()
    weight = run.leaf()
    for _ in range(100):
        scene = run.begin(2, run.op("Exp", 1, weight, saves=True), accumulates=False)
        shared_graph.on_backward(scene.call, seen(Seen.of(scene)))
    assert seen.times["scene"] < 10


@pytest.mark.parametrize(("calls_per_graph", "findings"), [(1, 1), (2, 0)])
def test_a_line_that_retains_is_explained_once_and_never_if_it_needs_to(calls_per_graph, findings):
    run, needless_retain, verdicts = Run(), detector("needless-retain"), []
    weight = run.leaf()
    for _ in range(20):
        loss = run.op("Exp", 1, weight, saves=True)
        for _ in range(calls_per_graph):
            scene = run.begin(2, loss, retains=True)
            verdicts += needless_retain.on_backward(scene.call, Seen.of(scene))
            run.finish(scene)
    assert len(verdicts) == findings


def test_a_fresh_graph_is_not_searched_for_stale_nodes():
    run = Run()
    scene = run.begin(2, run.op("Sum", 1, run.leaf()))
    seen = Asked(Seen.of(scene))
    assert list(detector("stale-graph").on_backward(scene.call, seen)) == []
    assert seen.times["stale_nodes"] == seen.times["walk_in"] == 0


class Searches(Seen):
    """Counts the scenes with names, each of which costs a search of the heap."""

    count = 0

    def scene(self, *, named=True):
        self.count += named
        return self.current


def stale_steps(*, is_carried):
    """What each of four steps with the same stale value asked."""
    run, stale_graph, steps = Run(), detector("stale-graph"), []
    weight = run.leaf()
    first = value = run.op("Cat", 1, weight, held="value")
    earlier = run.backward(3, run.op("Sum", 2, value))
    for _ in range(4):
        run.next_step()
        if is_carried:
            value = run.op("Cat", 1, weight, value)
        scene = run.begin(3, run.op("Sum", 2, value))
        steps.append(Asked(Searches.of(scene, stale=[StaleNodes(earlier, [first.index], [weight.index])])))
        list(stale_graph.on_backward(scene.call, steps[-1]))
        earlier = run.finish(scene)
    return steps


def test_the_heap_is_searched_for_a_stale_value_only_until_it_is_reported():
    assert [seen.count for seen in stale_steps(is_carried=False)] == [1, 0, 0, 0]


def test_a_graph_that_grows_with_each_step_is_compared_only_until_it_is_reported():
    assert [seen.times["stale_nodes"] for seen in stale_steps(is_carried=True)] == [1, 0, 0, 0]
