"""A backward call in a helper is told from the helper's other uses."""

import support

SETUP = """
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    def train(loss):
        loss.backward()
        opt.step()
    def through(loss):
        train(loss)  # inner
    x = torch.randn(3)
"""


def remarks(outcome, tmp_path, *markers):
    """With each marker in the place of its line."""
    (finding,) = outcome.findings
    found = {event.label: event.remark for event in finding.events}
    for marker in markers:
        place = f"{tmp_path / 'main.py'}:{support.line_of(tmp_path / 'main.py', f'# {marker}')}"
        found = {label: remark.replace(place, marker) for label, remark in found.items()}
    return found


def test_each_use_of_a_helper_is_named(watched, tmp_path):
    outcome = watched(f"""{SETUP}
    out = net(x)
    train(out.sum())  # first
    train(out.mean())  # second
    """)
    found = remarks(outcome, tmp_path, "first", "second")
    assert (found["freed"], found["failed"]) == ("reached from first", "reached from second")


def test_an_update_in_a_helper_is_placed_by_the_call_before_it(watched, tmp_path):
    outcome = watched(f"""{SETUP}
    a, b = net(x).sum(), net(x).mean()
    train(a)  # first
    train(b)  # second
    """)
    found = remarks(outcome, tmp_path, "first", "second")
    assert found["overwritten"] == "after the backward() reached from first"
    assert found["failed"] == "reached from second"


def test_every_fork_on_the_way_is_named(watched, tmp_path):
    outcome = watched(f"""{SETUP}
    train(net(x).sum())
    out = net(x)
    through(out.sum())  # first
    through(out.mean())  # second
    """)
    found = remarks(outcome, tmp_path, "inner", "first", "second")
    assert (found["freed"], found["failed"]) == ("reached from inner, from first", "reached from inner, from second")


def test_a_helper_with_one_use_gets_no_remark(watched, tmp_path):
    outcome = watched(f"""{SETUP}
    for _ in range(3):
        x = x + net(x)
        through(x.sum())
    """)
    found = remarks(outcome, tmp_path)
    assert found["freed"] == found["failed"] == ""
