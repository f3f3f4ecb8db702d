"""forbidden-operation, and NaNs of the forward pass: errors that come from outside a backward call."""

import pytest

import forked
import gradsan
import support

START = "import copy\nimport numpy as np\nlayer, other = nn.Linear(2, 2), torch.ones(2, requires_grad=True).exp()\n"
REFUSED = [
    ("w = torch.ones(2, requires_grad=True)", "w.sum().backward(); w -= w.grad", "w", "no-grad"),
    ("w = nn.Parameter(torch.ones(2))", "w[0].add_(other[0])", "w", "no-grad"),
    ("found = torch.zeros(2, requires_grad=True)", "found[0] = other[0]", "found", "out-of-place"),
    ("a, b = layer(other).chunk(2)", "b *= a", "b", "out-of-place"),
    ("out = layer(other)", "out.cpu().numpy()", "out", "detach"),
    ("out = layer(other)", "np.asarray(out)", "out", "detach"),
    ("layer.cache = layer(other)", "copy.deepcopy(layer)", "layer.cache", "detach"),
    ("with torch.inference_mode(): table = torch.ones(2)", "layer(table)", "table", "clone"),
    ("with torch.inference_mode(): table = torch.ones(2)", "other * table", "table", "clone"),
    ("errors = layer(other) ** 2", "errors.backward()", "errors", "reduce"),
    ("w = torch.ones(2, requires_grad=True) * 0.1", "torch.optim.SGD([w])", "w", "make-leaf"),
    ("out = layer(other)", "out.requires_grad = False", "out", "detach"),
]


@pytest.mark.parametrize(("made", "refused", "name", "fix"), REFUSED)
def test_the_variable_and_the_line_that_made_it_so(made, refused, name, fix, watched, line):
    outcome = watched(f"{START}{made}  # made\n{refused}  # refused")
    (finding,) = outcome.findings
    assert (finding.kind, finding.names[0], finding.fixes[0].kind) == ("forbidden-operation", name, fix)
    assert (finding.origin.line, finding.trigger.line) == (line("# made"), line("# refused"))
    assert gradsan.diagnose(outcome.error) == [finding] and finding.message in outcome.error.__notes__[0]


@pytest.mark.parametrize(("made", "refused"), [case[:2] for case in REFUSED[::2]])
def test_a_refusal_that_the_program_expects_is_none(made, refused, watched):
    outcome = watched(f"{START}{made}\ntry: {refused}\nexcept (RuntimeError, ValueError): print('caught')")
    assert (outcome.printed, outcome.kinds) == ("caught\n", [])


def test_a_refusal_is_found_from_the_command_line(tmp_path):
    support.write(tmp_path, "def show():\n    out = nn.Linear(2, 2)(torch.ones(2))\n    return out.numpy()\nshow()")
    done, report = forked.run("main.py", cwd=tmp_path)
    assert [(one["names"][0], one["severity"]) for one in report["findings"]] == [("out", "error")]
    assert (done.returncode, report["crash"]["diagnosed"], "crashed" in done.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("born", "loss", "words"),
    [
        ("(hidden - 9).log()", "bad.mean()", "the input is -"),
        ("hidden * 0 / (hidden * 0).sum()", "bad.tanh().mean()", "the second is 0"),
        ("(hidden.abs() + 200).exp()", "(bad / bad.sum()).mean()", "the input is 20"),
        ("(hidden - 9).sqrt()", "F.binary_cross_entropy(bad.sigmoid(), torch.ones(2))", "the input is -"),
        ("(hidden - 9).sqrt()", "torch.distributions.Normal(bad, 1).entropy().sum()", "the input is -"),
        ("torch.zeros(2) / torch.zeros(2).std()", "(hidden * bad).sum()", "the second is 0"),
    ],
)
def test_a_nan_of_the_forward_pass_is_traced_to_its_op(born, loss, words, watched, line):
    source = f"hidden = nn.Linear(2, 2)(torch.ones(2))\nbad = {born}\n({loss}).backward()"
    (finding,) = watched(source, nan=True).findings
    assert (finding.kind, finding.names[0], finding.origin.line) == ("nan-gradient", "bad", line("bad ="))
    assert words in finding.events[0].remark


@pytest.mark.parametrize(
    "loss",
    [
        "hidden.masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0)[1]",
        "(hidden + torch.tensor([0.0, 1.0]).log()).logsumexp(0)",
        "(hidden - torch.tensor([torch.nan, 1]).nan_to_num()).sum()",
        "hidden.sum() + (hidden.detach() - 9).log().nansum().clamp(0, 0) * hidden[0]",
        "hidden[torch.tensor([torch.nan, 1]).isfinite()].sum()",
    ],
)
def test_a_nan_or_infinity_that_reaches_no_gradient_is_none(loss, watched):
    outcome = watched(f"hidden = nn.Linear(2, 2)(torch.ones(2))\n({loss}).backward()", nan=True)
    assert (outcome.error, outcome.kinds) == (None, [])
