"""An edit goes to the variable at fault, and not to another function's that has the same name."""

import textwrap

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


@pytest.mark.parametrize("ending", ["torch.stack(values).sum().backward()", "return values", "show(values)"])
def test_an_unrelated_list_is_not_blamed_when_the_store_has_another_name(ending, tmp_path):
    source = f"""
        layer = nn.Linear(2, 1)

        def show(items):
            print(len(items))

        def warm_up():
            values = []
            for x in torch.randn(3, 2):
                values.append(layer(x).sum())
            {ending}

        class Meter:
            def __init__(self):
                self.values = []
            def add(self, value):
                so_far = self.values
                so_far.append(value)  # here

        meter = Meter()
        warm_up()
        for x in torch.randn(60, 2):
            loss = layer(x).sum()
            loss.backward()
            meter.add(loss)
    """
    assert_only_the_marked_line_is_blamed(support.write(tmp_path, source))


def test_an_unrelated_list_is_not_edited_when_the_store_cannot_be(tmp_path):
    source = """
        losses = []
        keep = losses.append
        warm_up()
        for x in torch.randn(60, 2):
            loss = layer(x).sum()
            loss.backward()
            keep(loss)  # here
    """
    path = support.write(tmp_path, textwrap.dedent(TRAINS_THROUGH_ITS_OWN) + textwrap.dedent(source))
    (finding,) = support.watched(path).findings
    assert (finding.origin.line, finding.fixes[0].patches) == (support.line_of(path, "# here"), [])


def test_a_list_is_edited_where_it_grows_and_not_where_it_is_returned_to(tmp_path):
    source = """
        layer = nn.Linear(2, 1)

        def evaluate():
            losses = []
            for x in torch.randn(60, 2):
                loss = layer(x).sum()
                losses.append(loss)  # here
            return losses

        losses = evaluate()
        layer(torch.ones(2)).sum().backward()
    """
    assert_only_the_marked_line_is_blamed(support.write(tmp_path, source))


HANDED_ON = {
    "returned": ("return losses", "log.take(epoch())"),
    "stored": ("log.losses = log.losses + losses  # here", "epoch()"),
    "passed": ("log.take(losses)", "epoch()"),
}


@pytest.mark.parametrize("way", HANDED_ON)
def test_a_list_that_is_handed_on_is_edited_where_the_lasting_one_grows(way, tmp_path):
    source = """
        class Log:
            losses = []
            def take(self, given):
                self.losses = self.losses + given{}

        layer, log = nn.Linear(2, 1), Log()

        def epoch():
            losses = []
            for x in torch.randn(3, 2):
                loss = layer(x).sum()
                loss.backward()
                losses.append(loss)
            {}

        for _ in range(30):
            {}
    """
    assert_only_the_marked_line_is_blamed(
        support.write(tmp_path, source.format("  # here" * (way != "stored"), *HANDED_ON[way]))
    )
