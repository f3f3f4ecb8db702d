"""On a large or odd program, what gradsan keeps, reads and prints stays small."""

import gc
import sys

import pytest
import spies
import torch
from torch import nn

import gradsan
import support
from gradsan._torch import nodes, saves
from gradsan.observe.errors import crashes
from gradsan.observe.graph import held_graphs, recomputation, snapshot
from gradsan.observe.heap import holders
from gradsan.observe.trace import provenance
from gradsan.observe.trace.operands import Op
from gradsan.observe.weights import gradients
from gradsan.observe.weights.routes import Routes
from gradsan.session import current
from gradsan.session.session import Session


def chain(length):
    value = torch.ones(1, requires_grad=True)
    for _ in range(length):
        value = value.sin()
    return value


def test_an_error_that_is_its_own_cause_has_an_end():
    error = RuntimeError()
    error.__cause__ = error
    assert set(crashes.chain(error)) == {error}


def test_an_error_that_repeats_on_a_growing_graph_is_not_diagnosed_each_time(watched):
    source = """
        state = torch.ones(1, requires_grad=True)
        for _ in range(30):
            for _ in range(20):
                state = state.sin()
            try:
                state.backward()
            except RuntimeError:
                pass
    """
    with spies.counted(Session, "explain") as diagnoses:
        assert watched(source).kinds[0] == "carried-state"
    assert len(diagnoses) < 10


def test_a_deep_recursion_gives_a_short_stack():
    def descend(depth):
        return descend(depth - 1) if depth else chain(1).backward()

    with gradsan.watch():
        descend(200)
        (call,) = current.session().history.calls
    assert 1 < len(call.stack) < 50


def test_a_tensor_that_is_held_many_times_has_few_holders():
    losses = [chain(1)] * 100
    taken = snapshot.take(losses[:1])
    taken.name_from(holders.search([sys._getframe()], holders.FULL))
    assert 1 < len(taken.graph.root_nodes[0].holders) < 8


def test_only_a_full_search_goes_to_the_middle_of_a_long_list():
    items = [None] * 1001
    items[500] = torch.ones(1)
    start = [holders.Link(items, "variable", "items")]
    assert holders.search([], holders.ROUTINE, extra=start).tensors == []
    assert any(link.value is items[500] for link in holders.search([], holders.FULL, extra=start).tensors)


def test_one_freed_node_stands_for_the_others_of_its_line():
    loss = chain(600)
    loss.backward()
    with spies.counted(saves, "read") as reads:
        taken = snapshot.take([loss], freed=list(nodes.walk([loss.grad_fn])))
    assert all(node.saves for node in taken.graph.nodes if not node.leaf)
    assert len(reads) < 5


def test_a_walk_leaves_nothing_on_a_graph_that_is_shallow():
    loss = chain(20)
    assert not any(node.metadata for node in nodes.walk([loss.grad_fn]))


def test_a_sum_of_many_cut_values_remembers_few_of_the_cuts():
    with gradsan.watch():
        total = sum(eval(compile("\n" * line + "chain(1).detach()", __file__, "eval")) for line in range(40))
        cuts = current.session().recorder.tracer.sources_of(total).cuts
    assert 1 < len(cuts) < 20


def test_a_value_that_is_doubled_again_and_again_can_be_cut(watched):
    source = """
        value = torch.ones((), requires_grad=True).exp()
        for _ in range(60):
            value = value + value
        torch.tensor(value.item()).backward()
    """
    assert watched(source).kinds == ["no-graph"]


def test_the_sources_of_dead_tensors_are_forgotten():
    sources = provenance.Provenance()
    taking_their_ids = []
    for _ in range(3000):
        sources.assign(torch.ones(1), provenance.UNKNOWN)
        taking_their_ids.append(torch.ones(1).untyped_storage())
    assert len(sources._by_memory) < 1500


def test_only_the_start_of_a_long_list_of_operands_is_read():
    assert len(Op([[0.5] * 100_000]).items) < 100


def test_no_large_tensor_is_copied_whole():
    large = torch.ones(1000, 1000)
    assert recomputation.sample_of(large).numel() < 200
    assert gradients.excerpt(large).values.numel() < large.numel() / 10


def test_a_graph_that_is_retained_for_long_remembers_few_values_of_its_leaves():
    weight = torch.ones(1, requires_grad=True)
    with gradsan.watch(trace=True):
        loss = weight.exp()
        for _ in range(40):
            loss.backward(retain_graph=True)
    assert len(loss.grad_fn.next_functions[0][0].metadata["gradsan.values"]) < 20


def test_a_gradient_passes_a_weight_that_is_transposed_first():
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    routes = Routes()
    routes.add(nodes.walk([second(first(torch.ones(1, 2))).grad_fn]))
    assert routes.of([id(first.weight)]).passed & routes.of([id(second.weight)]).leaves
    assert not routes.of([id(second.weight)]).passed & routes.of([id(first.weight)]).leaves


def test_a_call_whose_length_keeps_changing_is_not_learned_for_each():
    cell = nn.RNN(1, 1)
    with gradsan.watch():
        callees = current.session().recorder.nodes.repeats._callees
        for _ in range(3):
            loss = 0
            for length in range(1, 12):
                loss += cell(torch.ones(length, 1, 1))[0].sum()
            loss.backward()
    assert 1 < max(len(callee.templates) for callee in callees.values()) < 6


def test_old_wrappers_of_one_model_are_forgotten(one_rank):
    model = nn.Linear(1, 1)
    with gradsan.watch():
        for _ in range(30):
            nn.parallel.DistributedDataParallel(model)
        assert len(current.session().history.replicas) < 20


def test_a_row_of_the_memory_tables_is_short(tmp_path):
    line = "loss = sum(torch.ones(size, requires_grad=True).exp().sum() for size in range(50))  # " + "long " * 200
    path = support.write(
        tmp_path,
        f"import gradsan\n{line}\nrow = gradsan.memory(loss).by_line[0]\nprint(len(row.source), len(row.tensors))",
    )
    characters, tensors = map(int, support.watched(path).printed.split())
    assert 50 < characters < 300
    assert 0 < tensors < 5


def test_dead_weights_and_optimizers_are_forgotten():
    with gradsan.watch(trace=True):
        session = current.session()
        taking_their_ids = []
        for _ in range(30):
            weight = nn.Parameter(torch.ones(1))
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.sum().backward()
            del weight, optimizer
            taking_their_ids += [torch.ones(1), nn.Identity()]
        gc.collect()
        chain(1).backward()
        assert session.recorder.optimizers.numbers == {}
        assert len(session._outcomes.auditor.records.by_identity) < 3


def test_a_new_parameter_does_not_inherit_what_was_known_of_a_dead_one():
    with gradsan.watch():
        session = current.session()
        weight = nn.Parameter(torch.ones(1))
        session.history.explained.add(id(weight))
        session.history.ledger.record("inspected", [id(weight)], time=1)
        session.recorder.optimizers.note_parameter(weight, sys._getframe())  # as if it had the id of a dead one
    assert (session.history.explained, session.history.ledger.last("inspected", [id(weight)])) == (set(), 0)


@pytest.mark.parametrize(("trained_on", "is_unused"), [(1, True), (5, False)])
def test_a_pile_is_unused_though_one_of_its_graphs_was_trained_on(trained_on, is_unused):
    with gradsan.watch():
        pile = []
        for step in range(20):
            pile.append(chain(1))
            (pile[-1] if step < trained_on else chain(1)).backward()
        links = [holders.Link(tensor, "variable", "pile") for tensor in pile]
        variable = held_graphs.LiveHoldingVariable("pile", lambda taken: None, links=links)
        assert variable.graphs(len(pile)).unused is is_unused
