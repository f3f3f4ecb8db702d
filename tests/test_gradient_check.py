"""The check of a patched run, given edits that are right and edits that are slightly wrong."""

import sys

import pytest

import forked
import sandboxes
import support
from gradsan.fix.usable import unusable
from gradsan.launch.config import Config
from gradsan.trials.baseline import Baseline
from gradsan.trials.runner import Runner

HEALTHY = """
    import sys
    encoder, head = nn.Linear(3, 4), nn.Linear(4, 2)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    for step in range(30):
        optimizer.zero_grad()
        code = encoder(torch.randn(5, 3)).tanh()
        first, second = head(code).pow(2).mean(), code.abs().mean()
        (first + second).backward()
        optimizer.step()
    pass
"""
SHARED = HEALTHY.replace("(first + second).backward()", "first.backward(); second.backward()")


class ForkedRunner(Runner):
    def run(self, *arguments, **options):
        return forked.call(Runner(**vars(self)).run, *arguments, **options)


def checker(folder, source):
    path = support.write(folder, source)
    containment = sandboxes.strongest()
    runner = ForkedRunner([sys.executable, str(path)], Config(), 100, 300, containment, on_step=id, on_refusal=id)
    baseline = Baseline(runner, {}, runner.run({}), id)

    def check(old, new, changes):
        """`old` and `new` may be several, for an edit in several places."""
        text = path.read_text()
        for one, other in [(old, new)] if isinstance(old, str) else zip(old, new, strict=True):
            assert one in text
            text = text.replace(one, other)
        edited = {str(path): text.encode()}
        after = runner.run(edited, 1, baseline.run.step)
        comparison = baseline.check(after, changes, edited)
        return unusable(baseline.run, after, 1) or comparison.rejection, "\n".join(comparison.lines)

    yield check


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    yield from checker(tmp_path_factory.mktemp("healthy"), HEALTHY)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    yield from checker(tmp_path_factory.mktemp("shared"), SHARED)


def test_an_edit_that_changes_nothing_passes(healthy):
    same = "steps 1 to 20: same loss; same gradients for 4 of 4 parameters"
    rejection, lines = healthy("tanh()", "tanh().clone()", "nothing")
    assert rejection is None and lines.startswith(f"{same}\n")
    assert "and at the end: same 4 parameters, 2 module modes" in lines


WRONG = [
    ("code.abs()", "(0.99 * code + 0.01 * code.detach()).abs()", "later-steps", "others for `encoder`"),
    ("head(code)", "head(2 * code)", "gradients", "step 1: loss "),
    (".tanh()", ".tanh().detach()", "updates", "`encoder` would get no gradient"),
    (
        "optimizer.zero_grad()",
        "pass",
        "nothing",
        "step 2: same loss; same gradients for 4 of 4 parameters; another update",
    ),
    ("optimizer.step()", "optimizer.step(); optimizer.step()", "gradients", "60 updates, not 30"),
    ("range(30)", "range(29)", "model", "ended after 29 updates, not 30"),
    ("pass", "sys.exit(3)", "model", "ended with status 3"),
    ("pass", "try: 1 / 0\nexcept Exception: sys.exit(1)", "model", "ZeroDivisionError"),
]


@pytest.mark.parametrize(("old", "new", "changes", "rejection"), WRONG)
def test_what_an_edit_does_not_declare_is_refused(healthy, old, new, changes, rejection):
    assert rejection in healthy(old, new, changes)[0]


def test_a_first_step_that_fails_is_compared_with_what_its_losses_would_have_sent(shared):
    rejection, lines = shared("first.backward(); second.backward()", "(first + second).backward()", "nothing")
    assert rejection is None and "step 1: same loss; same gradients for 4 of 4 parameters" in lines
    assert "others for `encoder`" in shared("head(code)", "head(code.detach())", "nothing")[0]
    rejection, lines = shared("head(code)", "head(code.detach())", "one-loss")
    assert rejection is None and "2 of 4 parameters; others for `encoder`, as the fix says" in lines


def test_a_program_that_never_repeats_is_not_held_to_its_values(tmp_path):
    for check in checker(tmp_path, HEALTHY.replace("import sys", "torch.seed()")):
        rejection, lines = check("tanh()", "tanh().clone()", "nothing")
        assert rejection is None and "values were not compared" in lines
        assert "no gradient" in check(".tanh()", ".tanh().detach()", "nothing")[0]
