"""Which constants in a loss are lost terms or lost gradients, told as plain data."""

import struct

import pytest

from events import Run, Seen, at, standing
from gradsan.kinds.common import losses
from gradsan.kinds.constant_gradient import ConstantGradient
from gradsan.kinds.cut_term import CutTerm
from gradsan.kinds.cut_term.numbers import NumberSources
from gradsan.model.events import Constant, Cut


def single(number):
    return struct.unpack("f", struct.pack("f", number))[0]


TOTALS = [0.7312, 0.5123, 0.3377]
NUMBERS = {
    "a multiple that has been rounded to float32": (TOTALS, [single(0.3 * total) for total in TOTALS], True),
    "a multiple plus an offset, with the rounding of Python's floats": (TOTALS, [0.3 * t + 1.7 for t in TOTALS], True),
    "a schedule": (TOTALS, [0.9, 0.81, 0.729], False),
    "a schedule beside a metric that stands still": ([0.5, 0.5, 0.7], [0.9, 0.81, 0.729], False),
    "a schedule beside a metric that starts at zero": ([0.0, 0.5, 0.7], [0.9, 0.81, 0.729], False),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_comes_from_a_cut_if_it_moves_with_it(name):
    totals, added, is_from_the_cut = NUMBERS[name]
    sources = NumberSources()
    for total, value in zip(totals, added, strict=True):
        cut = Cut(at(1), "number", "item", escaped=True, total=total)
        source = sources.source_of(Constant(at(2), 0, value=value), {cut.stack: cut})
    assert (source is cut) == is_from_the_cut


@pytest.mark.parametrize("nested", [False, True])
def test_what_a_custom_backward_differentiates_is_no_loss(nested):
    run = Run()
    weight = run.leaf()
    cut = run.note(Cut(at(1), "detach", "detach", frozenset({weight.index})))
    total = run.op("Add", 2, run.op("Exp", 2, weight), None, cuts=(cut,))
    run.note(Constant(at(2), total.sequence, (cut,)))
    scene = run.begin(3, total, nested=nested)
    assert len(list(CutTerm().after_backward(scene.call, Seen.of(scene)))) == (not nested)


@pytest.mark.parametrize(("ops_between", "feeds_a_layer"), [(0, True), (20, False)], ids=["input", "labels"])
def test_labels_that_go_into_the_same_call_as_a_whole_model_feed_no_layer(ops_between, feeds_a_layer):
    run = Run()
    node = run.op("Mm", 1, run.leaf())
    for _ in range(ops_between):
        node = run.op("Tanh", 1, node)
    join = run.op("Sub", 1, node, None)
    assert losses.feeds_a_layer(run.graph, [join]) == feeds_a_layer


def add_a_gradient(run, weight, taken, used):
    """The scene of a loss that has a gradient as a term. `taken` and `used` describe the two calls."""
    producer = run.backward(**{"line": 2, "loss": run.op("Mm", 1, weight), "accumulates": False, **taken})
    slope = run.note(Cut(producer.stack, "gradient", "grad()", producer.depends, call=producer))
    return run.begin(4, run.op("Add", 3, run.op("Exp", 3, weight), None, cuts=(slope,)), **used)


CALLS = {
    "a penalty": ({}, {}, 1),
    "one that torch.autograd.functional takes": ({"library": "torch.autograd.functional"}, {}, 1),
    "one that PyTorch takes for its own ends": ({"library": "torch.distributed.pipelining"}, {}, 0),
    "one from inside a reentrant checkpoint, where create_graph cannot reach": ({"nested": True}, {}, 0),
    "an iteration in which a line takes up its own last result": ({"line": 4}, {"accumulates": False}, 0),
    "a sum inside a custom backward": ({}, {"nested": True}, 0),
    "a sum whose derivative only goes on into a later loss": ({}, {"creates": True}, 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_is_lost_only_if_the_user_takes_it_for_a_loss(name):
    taken, used, reported = CALLS[name]
    run = Run()
    scene = add_a_gradient(run, run.leaf(), taken, used)
    assert len(list(ConstantGradient().after_backward(scene.call, Seen.of(scene)))) == reported


def test_a_gradient_that_is_taken_anew_is_no_target_though_its_next_use_is_not_traced():
    run = Run()
    weight = run.leaf()
    scene = add_a_gradient(run, weight, {}, {})
    verdicts = list(ConstantGradient().after_backward(scene.call, Seen.of(scene)))
    run.next_step()
    add_a_gradient(run, weight, {}, {"traced": False})
    assert len(standing(verdicts, Seen(run.history))) == 1
