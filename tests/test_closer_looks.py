"""A kind may ask for more steps to be walked, and for the heap to be searched. Neither goes on for ever."""

import contextlib
import textwrap

import pytest

import devices
from gradsan.observe import sampler
from gradsan.session.context import LiveContext
from gradsan.session.findings import FindingLog
from gradsan.session.outcomes import Outcomes
from gradsan.session.suspicions import Suspicions

SETUP = """
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
model = nn.Sequential(body, nn.Dropout(0.1), head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(8, 4)
def update(loss):
    optimizer.zero_grad()
    loss.pow(2).mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def brief_trace(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


@pytest.fixture
def calls_of(monkeypatch):
    """Gives a list that gets an item for each call of a method."""

    def count(owner, name):
        calls, method = [], getattr(owner, name)

        def counted(*arguments, **options):
            calls.append(None)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return count


def loop(step, steps, before=""):
    return f"{SETUP}{before}\nfor step in range({steps}):\n" + textwrap.indent(textwrap.dedent(step), "    ")


NEVER_CLEARED = "model(x).mean().backward()\noptimizer.step()"
MOSTLY_UNWALKED = {
    "a clip that no update ever judges": loop(
        "nn.utils.clip_grad_norm_(unused.parameters(), 1.0)\nupdate(model(x))", 120, "unused = nn.Linear(1, 1)"
    ),
    "an optimizer that only clears": loop(
        "optimizer.zero_grad()\nmodel(x).mean().backward()\nhead.weight.grad.norm()", 140
    ),
    "batches that are dropped, one or two at a time": loop(
        "optimizer.zero_grad()\nmodel(x).mean().backward()\nif step % 5 in (1, 4):\n    optimizer.step()", 400
    ),
    "a wrong order that has been reported": loop(NEVER_CLEARED, 60),
    "a suspicion that lasts": loop("update(head(body(x).detach()))", 400),
    "a new input in each step, whose gradient is zero": loop(
        "update(model(x + 0 * torch.ones(4, requires_grad=True)))", 60
    ),
    "a dry run of a model that is thrown away": loop(
        "update(model(x))",
        60,
        "def dry_run(trial):\n    optimizer = torch.optim.SGD(trial.parameters(), lr=0.1)\n"
        "    trial(x).sum().backward()\n"
        "dry_run(nn.Linear(4, 1))",
    ),
    "gradients in eval mode that no update follows": loop(
        """
        optimizer.zero_grad()
        model(x).mean().backward()
        head.weight.grad.norm()
        if step < 3:
            optimizer.step()
        elif step == 3:
            with torch.no_grad():
                model.eval()(x)
        """,
        200,
    ),
}


@pytest.mark.parametrize("name", MOSTLY_UNWALKED)
def test_most_steps_are_not_walked(name, watched, calls_of):
    walks = calls_of(Outcomes, "after_walk")
    outcome = watched(MOSTLY_UNWALKED[name] + "\nprint(step)")
    assert outcome.error is None
    assert len(walks) < int(outcome.printed) / 2


def test_weights_that_get_gradients_are_not_followed_by_a_trace(watched, calls_of):
    requests = calls_of(LiveContext, "trace_next")
    assert watched(loop("update(model(x))", 8)).kinds == []
    assert requests == []


LASTING = {
    "an optimizer that never steps": loop("optimizer.zero_grad()\nmodel(x).mean().backward()", 30),
    "an optimizer that stops": loop(
        "optimizer.zero_grad()\nmodel(x).mean().backward()\nif step < 3:\n    optimizer.step()", 60
    ),
    "a rate of zero": loop("update(model(x))", 30, "optimizer.param_groups[0]['lr'] = 0.0"),
    "weights that are not finite": loop("update(model(x * torch.nan))", 30),
    "a comparison, which leaves a layer untrained": loop("update(head((body(x) > 0).float()))", 30),
}


@pytest.mark.parametrize("name", LASTING)
def test_a_lasting_fault_is_suspected_once(name, watched, calls_of):
    raised = calls_of(Suspicions, "add")
    assert len(watched(LASTING[name], trace=True).findings) == len(raised) == 1


@pytest.mark.parametrize("device", [contextlib.nullcontext, devices.late_answers])
def test_a_wrong_order_is_put_into_words_once(device, watched, calls_of):
    written = calls_of(FindingLog, "add")
    with device():
        assert watched(loop(NEVER_CLEARED, 30)).kinds == ["step-order"]
    assert len(written) == 1


def test_training_without_gradients_is_looked_at_ever_more_rarely(watched, calls_of):
    looks = calls_of(LiveContext, "leaves")
    assert watched(loop("head.bias.data += 0.1\noptimizer.step()", 200)).kinds == []
    assert len(looks) < 20
