"""wrong-backward and checkpoint-mismatch: a backward pass that does not belong to its forward pass."""

import pytest
import torch

import forked
import gradsan
import support

FUNCTION = """
    import random
    calls, log = 0, []
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, size, x, w):
            global calls
            calls += 1
            log.append(random.random() + torch.rand(()).item())
            print("forward")
            ctx.save_for_backward(x, w)
            return {}
        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return {}  # returns
    random.seed(0)
    layer, w = nn.Linear(3, 3), torch.randn(3, requires_grad=True)
    for x in torch.randn(5, 4, 3):
        Op.apply(2, layer(x), w).pow(2).sum().backward()
    print(calls, log, w.grad, layer.bias.grad, torch.rand(()), random.random())
"""


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        ("x * x * w", "None, g * x * w, (g * x * x).sum(0)", "0.5 times the right gradient for `x`"),
        ("x * w", "None, g * w, (g * x).mean(0)", "0.25 times the right gradient for `w`"),
        ("x.sin() * w", "None, g * x.sin() * w, (g * x.sin()).sum(0)", "for `x` that is off by"),
        ("x * w", "None, g * w, None", "no gradient for `w`"),
        ("(x * w).sum()", "None, w.expand_as(x), x.sum(0)", "times the right gradient"),
        ("(x * w).float().tanh()", "None, -g * w / (x * w).cosh() ** 2, (g * x / (x * w).cosh() ** 2).sum(0)", "-1 t"),
    ],
)
def test_a_wrong_value_is_found_with_the_flag_and_changes_no_result(forward, backward, words, watched, line):
    plain, verified = (watched(FUNCTION.format(forward, backward), verify=flag) for flag in (False, True))
    (finding,) = verified.findings
    assert (finding.kind, finding.origin.line, words in finding.message) == ("wrong-backward", line("# returns"), True)
    assert (plain.kinds, plain.printed) == ([], verified.printed)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("x.relu() * w", "None, g * w * (x > 0), (g * x.relu()).sum(0)"),
        ("(x + w).round()", "None, g, g.sum(0)"),
        ("(x > w).to(x)", "None, g / (1 + x.abs()) ** 2, None"),
        ("(x / w).round() * w", "None, g, (g * ((x / w).round() - x / w)).sum(0)"),
        ("x.clamp(-0.1, 0.1)", "None, g, None"),
        ("x.clone()", "None, -0.3 * g, None"),
        ("x * w", "None, (g * w).clamp(-0.1, 0.1), (g * x).sum(0)"),
        ("x * w + torch.randn_like(x)", "None, g * w, (g * x).sum(0)"),
        ("x * w", "None, 1.005 * g * w, (g * x).sum(0)"),
    ],
)
def test_a_right_or_deliberate_backward_is_quiet(forward, backward, watched):
    plain, verified = (watched(FUNCTION.format(forward, backward), verify=flag) for flag in (False, True))
    assert (verified.error, verified.kinds, verified.printed) == (None, [], plain.printed)


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        ("g * w, g.sum(0)", "returns 2 gradients for 3 arguments"),
        ("None, g * w, g.sum(1)", "shape [4] for `w`, which has [3]"),
        ("g, g * w, g.sum(0)", "does not fit `size`"),
    ],
)
def test_a_wrong_number_or_shape_needs_no_flag(backward, words, watched, line):
    (finding,) = watched(FUNCTION.format("x * w", backward)).findings
    assert (finding.origin.line, words in finding.message) == (line("# returns"), True)


def test_the_flag_reaches_the_program(tmp_path):
    support.write(tmp_path, FUNCTION.format("x * w", "None, g * w, None"))
    assert forked.run("--verify", "main.py", cwd=tmp_path)[1]["findings"][0]["kind"] == "wrong-backward"


REGION = """
    import random
    from torch.utils.checkpoint import checkpoint
    layer, norm, runs = nn.Linear(4, 4), nn.BatchNorm1d(4), []
    def region(x):
        runs.append(again := len(runs) % 2)
        hidden = layer(x).tanh()
        if again:
            hidden = {1}  # second
        else:
            hidden = {0}  # first
        return layer(hidden).sin()
    for x in torch.randn(4, 6, 4):
        checkpoint(region, x.requires_grad_(), use_reentrant={2}).sum().backward()  # call
"""


@pytest.mark.parametrize(
    ("first", "second", "raises"),
    [("hidden[:4]", "hidden[:5]", True), ("hidden.exp()", "hidden + 1", True), ("hidden.sin()", "hidden.cos()", False)],
)
def test_the_first_op_that_differs_with_both_lines(first, second, raises, watched, line):
    outcome = watched(REGION.format(first, second, False))
    (finding,) = outcome.findings
    assert (finding.kind, outcome.error is not None) == ("checkpoint-mismatch", raises)
    assert [one.site.line for one in finding.events[:3]] == [line("# call"), line("# first"), line("# second")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_other_values_from_the_same_ops(reentrant, watched, line):
    source = REGION.format(*["hidden"] * 2, reentrant).replace(".tanh()", ".tanh() + random.random()  # draws")
    (finding,) = watched(source).findings
    assert (finding.kind, finding.origin.line) == ("checkpoint-mismatch", line("# call" if reentrant else "# draws"))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "same",
    [
        "F.dropout(hidden)",
        "norm(hidden)",
        "hidden + torch.randn(4)",
        "hidden[:, torch.randperm(4)]",
        "checkpoint(layer, hidden, use_reentrant=False)",
    ],
)
def test_a_region_that_repeats_itself_is_quiet(same, reentrant, watched):
    outcome = watched(REGION.format(same, same, reentrant))
    assert (outcome.error, outcome.kinds) == (None, [])


def test_verify_also_checks_a_function_inside_compiled_code(tmp_path):
    source = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x
            @staticmethod
            def backward(ctx, upstream):
                return upstream * ctx.saved_tensors[0]
        compiled = torch.compile(lambda x: Square.apply(x).sum(), backend="eager")
        compiled(torch.randn(3, requires_grad=True)).backward()
    """
    support.write(tmp_path, source)
    _, report = forked.run("--verify", "main.py", cwd=tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == ["wrong-backward"]


def test_a_slope_that_is_next_to_nothing_may_be_left_out(watched):
    source = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, tie_breaker):
                ctx.save_for_backward(x)
                return x**2 + 1e-9 * tie_breaker
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.saved_tensors[0], None
        Square.apply(*torch.rand(2, 3, requires_grad=True)).sum().backward()
    """
    assert watched(source, verify=True).kinds == []


def test_why_a_function_cannot_be_verified_is_said_briefly():
    class Uncopyable:
        def __deepcopy__(self, memo):
            raise ValueError("long " * 500)

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    with gradsan.watch(verify=True) as watch:
        Exp.apply(torch.ones(1, requires_grad=True), Uncopyable())
    (notice,) = watch.notices
    assert "ValueError: long" in notice
    assert len(notice) < 400
