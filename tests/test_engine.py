"""The engine's edges: bad input, what it refuses, and what it says."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradsan
import support
from gradsan.cli import main
from gradsan.engine import ops


@pytest.fixture
def x():
    return torch.rand(256, requires_grad=True)


CALLS = {
    "plan": gradsan.plan,
    "steps": gradsan.steps,
    "backward": gradsan.backward,
    "grad": lambda outputs: gradsan.grad(outputs, torch.ones(1, requires_grad=True)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [(torch.ones(1), RuntimeError, "has no graph"), (1.5, TypeError, "not float"), ([], ValueError, "is empty")],
)
def test_bad_outputs(call, given, error, cause):
    with pytest.raises(error, match=cause):
        CALLS[call](given)


@pytest.mark.parametrize("call", ["steps", "backward", "grad"])
def test_a_non_scalar_needs_a_gradient(call, x):
    with pytest.raises(RuntimeError, match="scalar"):
        CALLS[call](x * 2)


def test_plan_counts_each_storage_once_and_parameters_apart(x):
    hidden = x.exp()
    loss = hidden.view(16, 16).sin().sum() + (hidden * x).sum()
    plan = gradsan.plan(loss)
    assert (plan.freed_bytes, plan.parameter_bytes) == (1024, 1024)
    assert gradsan.plan(loss, keep=hidden).freed_bytes == gradsan.plan(loss, retain_graph=True).freed_bytes == 0
    assert "ExpBackward0 (`hidden`): frees result [256] (1.0 KiB)" in str(plan)


def test_plan_runs_no_hook_and_recomputes_nothing(x):
    seen = []
    y = checkpoint(lambda t: (seen.append("forward"), t.sin())[1], x, use_reentrant=False)
    y.register_hook(seen.append)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: (seen.append("unpack"), t)[1]):
        loss = y.cos().sum()
    assert (gradsan.plan(loss).fails, seen) == (False, ["forward"])


def test_answers_gain_lines_under_watch(x):
    with gradsan.watch():
        y = x.exp().sum()
        y.backward()
        plan = gradsan.plan(y)
    assert plan.fails and plan.failing.source.file == __file__
    assert f"test_engine.py:{plan.failing.source.line + 1} has freed" in plan.reason


def test_steps_are_lazy_and_leave_grad_mode_alone(x):
    steps = gradsan.steps((x * x).sum())
    assert next(steps).name == "SumBackward0" and torch.is_grad_enabled()
    assert "MulBackward0: [256] norm 16 -> [256] norm" in str(steps)
    assert [step.leaf is x for step in steps] == [False, True]


@pytest.mark.parametrize("place", ["leaf", "inner", "node", "module"])
def test_steps_mark_what_a_hook_would_change(place, x):
    layer = torch.nn.Tanh()
    if place == "module":
        layer.register_full_backward_hook(lambda module, given, got: (given[0] * 2,))
    inner = x.sin()
    if place in ("leaf", "inner"):
        (x if place == "leaf" else inner).register_hook(lambda gradient: gradient * 2)
    elif place == "node":
        inner.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    loss = layer(inner + 1).sum()
    first, *_, last = gradsan.steps(loss)
    assert not first.caveats and "MAY DIFFER" in str(last)


def test_steps_refuse_what_they_cannot_equal(x):
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradsan.steps(checkpoint(torch.sin, x, use_reentrant=True).sum())
    loss = x.exp().sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="has freed what it saved"):
        gradsan.steps(loss)


def test_keep_frees_each_node_as_it_runs_and_runs_hooks(x):
    trunk = x.exp()
    head = trunk + 1
    loss, saved, alive = head.sin().sum(), weakref.ref(head.untyped_storage()), []
    del head
    trunk.register_hook(lambda _: alive.append(saved() is not None))
    gradsan.backward(loss, keep=trunk)
    assert alive == [False]
    with pytest.raises(RuntimeError, match=r"second time.*gradsan.backward\(\) at .*test_engine.py.*keep="):
        loss.backward()
    (again,) = gradsan.grad(trunk.sum(), x, keep=[])
    assert torch.equal(again, x.exp())


def test_a_released_part_gets_a_diagnosis_under_watch(x):
    with gradsan.watch() as watch:
        trunk = x.exp()
        head = trunk.sin()
        gradsan.backward(head.sum(), keep=trunk)
        with pytest.raises(RuntimeError):
            head.mean().backward()
    assert [(finding.kind, finding.names[0]) for finding in watch.findings] == [("shared-graph", "head")]


@pytest.mark.parametrize("accident", ["second time", "inplace operation"])
def test_backward_fails_before_any_grad_has_changed(accident, x):
    old, other = x.exp(), torch.ones(1, requires_grad=True)
    loss = old.sum() + other.exp()
    torch.autograd.grad(old.sum(), x) if accident == "second time" else old.detach().add_(1)
    with pytest.raises(RuntimeError, match=accident):
        gradsan.backward(loss)
    assert other.grad is None
    with pytest.raises(RuntimeError, match=accident):
        loss.backward()
    assert other.grad is not None


def test_what_cannot_be_released_is_reported(x):
    trunk = x.exp()
    with pytest.warns(UserWarning, match="could not release what 1 node saved .SinBackward0") as seen:
        gradsan.backward(checkpoint(torch.sin, trunk, use_reentrant=False).sum(), keep=trunk)
    assert seen[0].filename == __file__


def test_keep_passes_on_pytorchs_arguments(x):
    trunk, unused = x.exp(), torch.ones(1, requires_grad=True)
    seeds = torch.eye(256)[:2]
    options = {"is_grads_batched": True, "allow_unused": True}
    expected = torch.autograd.grad(trunk.sin(), [x, unused], seeds, retain_graph=True, **options)
    got = gradsan.grad(trunk.sin(), [x, unused], seeds, keep=trunk, **options)
    assert torch.equal(got[0], expected[0]) and got[1] is None
    gradsan.backward((trunk * unused).sum(), inputs=[unused], keep=trunk)
    assert x.grad is None and unused.grad is not None


def test_explain_gives_the_true_reason():
    images, labels = torch.rand(2, 3, requires_grad=True), torch.tensor([0, 1])
    image, label = images[0], labels[0]
    assert "`image` is not a leaf: Select computed it from a tensor that requires grad (`images`)" in str(
        gradsan.explain(image)
    )
    assert "any number of backward passes" in str(gradsan.explain(image))
    assert "torch.int64, cannot have gradients" in str(gradsan.explain(label))
    assert [gradsan.explain(tensor).gets_grad for tensor in (images, image, label)] == [True, False, False]
    loss = image.exp().sum()
    loss.backward()
    assert "fails at ExpBackward0" in str(gradsan.explain(loss))


def test_path_tells_the_outputs_of_one_op_apart(x):
    left, right = x.chunk(2)
    assert [node.name for node in gradsan.path(left.sum(), left)] == ["SumBackward0", "SplitBackward0"]
    assert gradsan.path(left.sum(), right) is gradsan.path(x.detach().sum(), x) is None


def test_a_deep_graph_goes_through_plan_and_is_destroyed(tmp_path):
    program = """
        import gradsan
        y = torch.ones(1, requires_grad=True)
        for _ in range(200_000):
            y = y + 1
        print(len(gradsan.plan(y).runs))
        del y
    """
    done = support.python(support.write(tmp_path, program), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "200001\n")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("reshape", "saves nothing"),
        ("mul", "other (if self requires grad), self (if other requires grad)"),
        ("nn.ReLU", "saves result"),
        ("F.linear", "the first tensor (if the second requires grad)"),
        ("nn.BatchNorm2d", "NativeBatchNormBackward0"),
        ("MeanBackward0", "saves nothing"),
    ],
)
def test_ops_by_the_names_that_users_know(name, says, capsys):
    assert main(["ops", name]) == 0
    assert says in capsys.readouterr().out


def test_an_unknown_op_gets_suggestions(capsys):
    assert main(["ops", "reshpe"]) == 2
    assert "did you mean reshape" in capsys.readouterr().err


def test_ops_said_to_save_nothing_are_those_that_run_twice(tmp_path):
    listed = set(support.cli("ops", "--saves-nothing", cwd=tmp_path).stdout.split())
    unary = [
        "neg",
        "t",
        "sum",
        "mean",
        "clone",
        "flatten",
        "ceil",
        "exp",
        "abs",
        "relu",
        "sqrt",
        "square",
        "trace",
        "std",
    ]
    for name in unary:
        y = getattr(torch, name)(torch.rand(3, 3, requires_grad=True))
        y.sum().backward()
        assert (name in listed) == ops.lookup(name).saves_nothing == (gradsan.plan(y).fails is False), name
    assert {"add", "view", "cat", "permute"} <= listed
