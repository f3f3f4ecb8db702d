"""An edit goes to the variable at fault, and not to another function's that has the same name."""

import pytest

import support

TRAINS_THROUGH_ITS_OWN = """
    layer = nn.Linear(2, 1)

    def warm_up():
        losses = []
        for x in torch.randn(3, 2):
            loss = layer(x).sum()
            losses.append(loss)
        torch.stack(losses).sum().backward()
"""
LEAKS = {
    "global": """
    warm_up()
    losses = []
    for x in torch.randn(60, 2):
        loss = layer(x).sum()
        loss.backward()
        losses.append(loss)  # here
    """,
    "local": """
    def train():
        losses = []
        for x in torch.randn(60, 2):
            loss = layer(x).sum()
            loss.backward()
            losses.append(loss)  # here
    warm_up(), train()
    """,
    "parameter": """
    def step(x, losses):
        loss = layer(x).sum()
        loss.backward()
        losses.append(loss)  # here
    warm_up()
    losses = []
    for x in torch.randn(60, 2):
        step(x, losses)
    """,
    "closure": """
    def train():
        losses = []
        def step(x):
            loss = layer(x).sum()
            loss.backward()
            losses.append(loss)  # here
        for x in torch.randn(60, 2):
            step(x)
    warm_up(), train()
    """,
    "declared": """
    def step(x):
        global losses
        loss = layer(x).sum()
        loss.backward()
        losses += [loss]  # here
    warm_up()
    losses = []
    for x in torch.randn(60, 2):
        step(x)
    """,
    "attribute": """
    class Meter:
        def __init__(self):
            self.losses = []
    meter = Meter()
    warm_up()
    for x in torch.randn(60, 2):
        loss = layer(x).sum()
        loss.backward()
        meter.losses.append(loss)  # here
    """,
}


def assert_only_the_marked_line_is_blamed(path):
    (finding,) = support.watched(path).findings
    line = support.line_of(path, "# here")
    assert (finding.kind, finding.origin.line) == ("graph-leak", line)
    (edit,) = finding.fixes[0].patches[0].edits
    assert path.read_text().count("\n", 0, edit.start) + 1 == line


@pytest.mark.parametrize("holder", LEAKS)
def test_a_list_that_is_trained_through_keeps_its_graphs(holder, tmp_path):
    assert_only_the_marked_line_is_blamed(support.write(tmp_path, TRAINS_THROUGH_ITS_OWN + LEAKS[holder]))


def test_a_local_name_for_the_same_list_is_edited(tmp_path):
    source = """
        layer, losses = nn.Linear(2, 1), []

        def note(log, loss):
            losses = log
            losses.append(loss)  # here

        for x in torch.randn(60, 2):
            loss = layer(x).sum()
            loss.backward()
            note(losses, loss)
    """
    assert_only_the_marked_line_is_blamed(support.write(tmp_path, source))
