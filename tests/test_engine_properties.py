"""The engine against PyTorch, on random graphs and real models."""

import random

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import gradsan
import support
from gradsan.compat import ignoring_warnings
from graphs import all_nodes, build

sources = st.integers(0, 10**6)


def on_models(test):
    for name in ("lstm", "conv", "transformer"):
        test = example(source=name)(test)
    return test


def same_bits(ours, theirs):
    if ours is None or theirs is None:
        return ours is theirs
    return ours.dtype == theirs.dtype and torch.equal(ours.nan_to_num(), theirs.nan_to_num())


def test_the_comparison_rejects_one_wrong_bit():
    x = torch.rand(3)
    assert same_bits(x, x.clone()) and not same_bits(x, x.nextafter(x + 1)) and not same_bits(x, x.double())


def is_freed(node):
    """Asks PyTorch itself."""
    names = ["saved_tensors"] if hasattr(node, "_forward_cls") else []
    for name in names or [name for name in dir(node) if name.startswith("_saved_")]:
        try:
            getattr(node, name)
        except RuntimeError as error:
            if "second time" in str(error):
                return True
    return False


@on_models
@given(source=sources)
def test_plan_agrees_on_order_frees_fills_and_failure(source):
    leaves, values = build(source)
    choose = random.Random(source)
    outputs = [value.sum() for value in choose.sample(values, 2)]
    retaining = choose.choice(values)
    retaining.retain_grad()
    accident = choose.choice(["none", "none", "freed", "overwritten"])
    if accident == "freed":
        choose.choice(values).sum().backward()
    elif accident == "overwritten":
        choose.choice(leaves + values).detach().add_(1)
    for tensor in (*leaves, retaining):
        tensor.grad = None
    inputs = choose.choice([None, choose.sample(leaves + values, 2)])
    nodes, ran = all_nodes(outputs), []
    freed_before = {node for node in nodes if is_freed(node)}

    plan = gradsan.plan(outputs, inputs)
    assert {node for node in nodes if is_freed(node)} == freed_before
    handles = [node.register_hook(lambda *_, node=node: ran.append(node)) for node in nodes]
    try:
        torch.autograd.grad(outputs, inputs) if inputs else torch.autograd.backward(outputs)
        failed = False
    except RuntimeError:
        failed = True
    for handle in handles:
        handle.remove()

    if plan.fails is None:
        assert "CopySlices" in plan.reason
    else:
        assert plan.fails == failed
    names = [node.name() for node in ran]
    if failed and "CopySlices" in str([node.name for node in plan.runs[len(ran) : len(ran) + 1]]):
        return  # it failed on a save that PyTorch does not show
    assert [node.name for node in plan.runs] == names
    freed = [node.name() for node in ran if is_freed(node) and node not in freed_before]
    assert [node.name for node in plan.frees if "CopySlices" not in node.name] == freed
    assert set(map(id, plan.fills)) == {id(tensor) for tensor in (*leaves, retaining) if tensor.grad is not None}


@pytest.mark.parametrize("create_graph", [False, True])
@on_models
@given(source=sources)
def test_steps_give_pytorchs_gradients_bit_for_bit(source, create_graph):
    support.freeze_heap()  # steps() goes through every object, and hypothesis makes many
    leaves, values = build(source)
    outputs = [values[-1], values[len(values) // 2].sum()]
    seeds = [torch.randn_like(outputs[0]), None]
    steps = list(gradsan.steps(outputs, seeds, create_graph=create_graph))
    totals = {id(step.leaf): step.grad for step in steps if step.leaf is not None}
    assert all(leaf.grad is None for leaf in leaves) and not any(step.caveats for step in steps)
    assert [step.name for step in steps] == [node.name for node in gradsan.plan(outputs).runs]
    expected = torch.autograd.grad(
        outputs, leaves, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    for leaf, theirs in zip(leaves, expected, strict=True):
        ours = totals.get(id(leaf))
        assert same_bits(ours, theirs)
        assert theirs is None or ours.requires_grad == theirs.requires_grad
        if theirs is not None and theirs.requires_grad and isinstance(source, int):
            again = [
                torch.autograd.grad(g.sum(), leaf, retain_graph=True, allow_unused=True)[0] for g in (ours, theirs)
            ]
            assert same_bits(*again)


@on_models
@given(source=sources)
def test_keep_gives_the_gradients_of_retain_graph_and_frees_the_rest(source):
    results = []
    for selective in (False, True):
        leaves, values = build(source)
        first, second = values[-1].sum(), values[-2].pow(2).sum()
        if selective:
            with ignoring_warnings():
                gradsan.backward(first, keep=[second])
            kept = set(all_nodes([second]))
            saving = [node for node in all_nodes([first]) if node not in kept and node.name() == "TanhBackward0"]
            assert all(map(is_freed, saving)) and not any(map(is_freed, kept))
        else:
            first.backward(retain_graph=True)
        second.backward()
        results.append([leaf.grad for leaf in leaves])
    assert all(map(same_bits, *results))


@on_models
@given(source=sources)
def test_shared_knows_whether_one_backward_breaks_the_other(source):
    _, values = build(source)
    a, b = (value.sum() for value in random.Random(source).sample(values, 2))
    answer = gradsan.shared(a, b)
    a.backward()
    try:
        b.backward()
        broke = False
    except RuntimeError:
        broke = True
    assert answer.breaks is broke


@given(source=sources)
def test_path_exists_where_gradient_arrives(source):
    leaves, values = build(source)
    gradients = torch.autograd.grad(values[-1].sum(), leaves + values, allow_unused=True)
    assert [gradsan.path(values[-1], tensor) is None for tensor in leaves + values] == [g is None for g in gradients]
