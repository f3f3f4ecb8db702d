"""The trace sees what leaves no node, and the program cannot tell."""

import sys
import traceback
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import gradsan
import support
from gradsan.model.events import Cut, GradWrite, HandUpdate, RequiresGrad, Write, ZeroGrad
from gradsan.observe import sampler
from gradsan.session import current
from support import here

pytestmark = pytest.mark.usefixtures("each_way")


def traced(kind):
    return current.session().history.traced(kind)


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda t: t.detach(), "detach"),
        (lambda t: t.data, "detach"),
        (lambda t: t.item(), "number"),
        (lambda t: float(t), "number"),
        (lambda t: t.tolist(), "number"),
        (lambda t: t.numpy(force=True), "number"),
        (lambda t: torch.tensor(t), "rebuild"),
        (lambda t: torch.tensor([t, t]), "rebuild"),
        (lambda t: t.long(), "discrete"),
        (lambda t: t > 0, "discrete"),
        (torch.no_grad()(lambda t: t * 2), "no-grad"),
        (torch.inference_mode()(lambda t: t * 2), "inference"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_each_cut_is_seen_with_its_line_and_leaves(cut, reason):
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        cut(weight.exp().sum())
        (seen,) = traced(Cut)
    line = getattr(cut, "__wrapped__", cut).__code__.co_firstlineno
    assert (seen.reason, seen.leaves, seen.stack[0].line) == (reason, {id(weight)}, line)


def test_writes_flags_and_optimizer_calls_are_seen():
    layer = nn.Linear(2, 2)
    with gradsan.watch():
        optimizer, x = torch.optim.SGD(layer.parameters(), lr=0.1), torch.ones(2)
        first = x.mul_(2).requires_grad_() is x and here()
        with torch.no_grad():
            second = layer.bias.add_(1) is layer.bias and here()
        third = optimizer.zero_grad() or here()
        fourth = optimizer.step() or here()
        assert [(one.stack[0].line, one.grad_mode) for one in traced(Write)] == [(first, True), (second, False)]
        assert [(one.stack[0].line, one.identity) for one in traced(RequiresGrad)] == [(first, id(x))]
        assert [(one.stack[0].line, len(one.leaves)) for one in traced(ZeroGrad)] == [(third, 2)]
        assert [update.site.line for update in current.session().history.updates] == [fourth]


def test_most_steps_of_a_long_loop_are_not_traced():
    weight, modes = torch.ones(2, requires_grad=True), []
    with gradsan.watch():
        for _ in range(3000):
            modes.append(torch._C._len_torch_function_stack())
            weight.exp().sum().backward()
    assert all(modes[:10]) and 0 < sum(modes[500:]) < 20


def test_attention_keeps_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(3, 5, 16)

    def run():
        with torch.no_grad(), torch.profiler.profile() as profile:
            out = layer(x)
        return out.tolist(), "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}

    expected = run()
    with gradsan.watch():
        assert run() == expected and expected[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_torchscript_works():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.LayerNorm(2)), torch.randn(3, 2)
    with gradsan.watch() as watch:
        assert torch.equal(torch.jit.script(model)(x), model(x))
        assert torch.equal(torch.jit.trace(model, x)(x), model(x))
    assert watch.notices == []


def test_warnings_and_tracebacks_are_where_they_were():
    def run():
        with support.all_warnings() as said, pytest.raises(RuntimeError) as caught:
            torch.tensor(torch.ones(1))
            torch.ones(2) + torch.ones(3)
        return [(one.filename, one.lineno) for one in said], traceback.format_tb(caught.value.__traceback__)

    expected = run()
    with gradsan.watch():
        assert run() == expected and expected[0]


def test_a_default_device_can_come_and_go():
    with gradsan.watch():
        torch.set_default_device("meta")
        try:
            assert torch.ones(1).is_meta
        finally:
            torch.set_default_device(None)
        with torch.device("meta"):
            assert torch.ones(1).is_meta
        torch.ones(1, requires_grad=True).item()
        assert len(traced(Cut)) == 1


def test_a_parameter_can_be_swapped():
    """PyTorch refuses that for a tensor with a weak reference, and Module.to() swaps sharded ones."""
    layer, stray = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
    with gradsan.watch():
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            layer(stray).sum().backward()
            optimizer.step()
        for parameter in (layer.bias.requires_grad_(False), layer.weight, stray):
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter)))
            assert not parameter.any()


def patched():
    owners = (torch, torch.autograd, torch.overrides, torch.nn.functional, nn.Module, nn.Parameter)
    functions = [dict(vars(owner)) for owner in (*owners, torch.optim.Optimizer)]
    return functions, torch._C.is_anomaly_enabled(), torch._C._len_torch_function_stack(), sys.gettrace()


def test_every_patch_is_undone(tmp_path):
    path = support.write(tmp_path, support.CARRIED + "    torch.optim.SGD(cell.parameters()).step()")
    support.watched(path)  # PyTorch loads some of its parts late
    before = patched()
    support.watched(path)
    assert patched() == before


def test_a_fault_of_the_recorder_undoes_the_patches_at_once(monkeypatch):
    monkeypatch.delenv("GRADSAN_DEBUG")
    before = patched()
    with gradsan.watch() as watch:
        monkeypatch.setattr(current.session().recorder, "describe", None)
        torch.ones(1, requires_grad=True).exp().backward()
        assert patched() == before
    assert "stopped watching" in watch.notices[0]


def test_an_object_of_an_unhashable_class_stops_nothing(watched):
    odd = "    odd = type('Meta', (type,), {'__eq__': lambda a, b: a is b})('Odd', (), {})()"
    assert watched(f"\n{odd}{support.CARRIED}").kinds == ["carried-state"]


@pytest.mark.parametrize(
    "write",
    ["y.relu_()", "y += 1", "y[0] = 1", "nn.functional.relu(y, True)", "with torch.no_grad(): torch.neg(x, out=y)"],
)
def test_a_write_is_seen_however_it_is_called(write, tmp_path):
    source = f"x = torch.ones(2, requires_grad=True)\ny = x.exp()\nz = y.sum()\n{write}  # here\nz.backward()"
    path = support.write(tmp_path, source)
    (finding,) = support.watched(path).findings
    assert (finding.origin.line, finding.evidence) == (support.line_of(path, "# here"), "observed")


def test_selective_checkpointing_gives_the_same_gradient():
    def gradient():
        x = torch.arange(3.0, requires_grad=True)
        contexts = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
        checkpoint.checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False, context_fn=contexts).sum().backward()
        return x.grad

    with gradsan.watch() as watch:
        watched = gradient()
    assert torch.equal(watched, gradient()) and watch.findings == []


BY_HAND = {
    "weight.data.sub_(weight.grad)": HandUpdate,
    "weight.data = weight.data - weight.grad": HandUpdate,
    "weight.grad.mul_(2)": GradWrite,
    "weight.grad = torch.ones(2)": GradWrite,
    "weight.grad.data.zero_()": ZeroGrad,
    "weight.grad = None": ZeroGrad,
}


@pytest.mark.parametrize("statement", BY_HAND)
def test_what_is_done_with_a_gradient_by_hand_is_seen(statement):
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        weight.sum().backward()
        exec(compile(statement, __file__, "exec"))
        assert len(traced(BY_HAND[statement])) == 1


def test_a_write_is_no_update_if_the_gradient_was_read_in_an_earlier_step():
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        weight.sum().backward()
        assert weight.grad is not None
        weight.sum().backward()
        weight.data.clamp_(-1, 1)
        assert traced(HandUpdate) == []


def test_a_parameter_that_is_made_from_a_result_is_a_cut():
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        nn.Parameter(weight.exp())
        (made,) = traced(RequiresGrad)
    assert made.cuts[0].leaves == {id(weight)}


def test_new_data_is_not_taken_for_a_number_of_the_step_before():
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch():
        sources_of = current.session().recorder.tracer.sources_of
        weight.exp().sum().item()
        assert sources_of(torch.tensor(0.5)).guessed
        weight.sum().backward()
        assert not sources_of(torch.tensor(0.5)).guessed


def test_where_a_value_came_from_is_forgotten_while_nothing_is_traced():
    with gradsan.watch():
        tracer = current.session().recorder.tracer
        value = torch.ones(2, requires_grad=True).exp().detach()
        assert tracer.sources_of(value).cuts
        tracer.stop()
        assert not tracer.sources_of(value).cuts


def test_the_ops_of_an_optimizer_are_not_traced():
    layer = nn.Linear(2, 1)
    with gradsan.watch():
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        layer(torch.ones(2)).backward()
        optimizer.step()
        assert traced(Write) == []


def test_the_look_at_an_evaluation_ends_with_the_next_backward_call(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)
    layer, modes = nn.Linear(2, 1), []
    with gradsan.watch():
        for step in range(160):
            if step == 140:
                layer.eval().train()
            if step == 159:
                nn.Parameter(torch.ones(1))  # something new, which gets a trace
            modes.append(torch._C._len_torch_function_stack())
            layer(torch.ones(2)).backward()
        assert current.session().recorder.tracer.is_on
    assert modes[140:159] == [1] + [0] * 18
