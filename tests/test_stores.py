"""A leak is traced to the line that stores the tensor, also where that line has another name for the collection."""

import sys
import weakref

import pytest
import torch

import support
from gradsan.observe.heap import members, stores

LOOP = """
    layer = nn.Linear(2, 1)
    for i, x in enumerate(torch.randn(60, 2)):
        loss = layer(x).sum()
        loss.backward()
        {}
"""
FILLED = {
    "parameter": (
        """
    history = []
    def record(bucket, value):
        bucket.append(value)  # here
    """,
        "record(history, loss)",
    ),
    "keyword": (
        """
    history = []
    def record(value, *, into):
        into.append(value)  # here
    """,
        "record(loss, into=history)",
    ),
    "two helpers deep": (
        """
    history = []
    def push(items, item):
        items.append(item)  # here
    def record(bucket, value):
        push(bucket, value)
    """,
        "record(history, loss)",
    ),
    "local name": (
        """
    history = []
    def record(value):
        kept = history
        kept.append(value)  # here
    """,
        "record(loss)",
    ),
    "item": (
        """
    history = {}
    def record(table, key, value):
        table[key] = value  # here
    """,
        "record(history, i, loss)",
    ),
    "dict of lists": (
        """
    history = {"loss": []}
    def record(table, value):
        table["loss"].append(value)  # here
    """,
        "record(history, loss)",
    ),
    "one list of a dict": (
        """
    history = {"loss": []}
    def record(bucket, value):
        bucket.append(value)  # here
    """,
        "record(history['loss'], loss)",
    ),
    "beside lists of numbers": (
        """
    history = {"size": [], "loss": []}
    def record(table, value, size):
        table["size"].append(size)
        table["loss"].append(value)  # here
    """,
        "record(history, loss, len(x))",
    ),
    "beside a helper that stores numbers": (
        """
    history = []
    def note(bucket, value):
        bucket.append(value.item())
    def record(bucket, value):
        bucket.append(value)  # here
    """,
        "record(history, loss) if i else note(history, loss)",
    ),
    "beside a copy": (
        """
    history = []
    def record(bucket, value):
        recent = bucket[-3:]
        recent.append(i)
        bucket.append(value)  # here
    """,
        "record(history, loss)",
    ),
    "name used again": (
        """
    history = []
    def record(bucket, value):
        bucket.append(value)  # here
        bucket = []
        bucket.append(i)
    """,
        "record(history, loss)",
    ),
    "recursive helper": (
        """
    history = []
    def record(bucket, value):
        if isinstance(value, list):
            return [record(bucket, item) for item in value]
        bucket.append(value)  # here
    """,
        "record(history, [loss])",
    ),
    "any key": (
        """
    history = {"loss": [], "step": []}
    def record(table, **metrics):
        for key, value in metrics.items():
            table[key].append(value)  # here
    """,
        "record(history, loss=loss, step=i)",
    ),
    "setdefault": (
        """
    history = {}
    def record(table, key, value):
        table.setdefault(key, []).append(value)  # here
    """,
        "record(history, 'loss', loss)",
    ),
    "setdefault in the loop": ("\n    history = {}\n", "history.setdefault('loss', []).append(loss)  # here"),
    "pairs": (
        """
    history = []
    def record(bucket, step, value):
        bucket.append((step, value))  # here
    """,
        "record(history, i, loss)",
    ),
    "rows of two tensors": (
        """
    history = []
    def record(bucket, step, value):
        bucket.append({"step": step, "loss": value, "half": value / 2})  # here
    """,
        "record(history, i, loss)",
    ),
    "added in place": (
        """
    history = []
    def record(bucket, value):
        bucket += [value]  # here
    """,
        "record(history, loss)",
    ),
    "extended": (
        """
    history = []
    def record(bucket, *values):
        bucket.extend(values)  # here
    """,
        "record(history, loss)",
    ),
    "attribute": (
        """
    class Meter:
        def __init__(self):
            self.values = []
        def add(self, value):
            values_so_far = self.values
            values_so_far.append(value)  # here
    meter = Meter()
    """,
        "meter.add(loss)",
    ),
    "handed to an object": (
        """
    class Logger:
        def __init__(self, sink):
            self.sink = sink
        def log(self, value):
            self.sink.append(value)  # here
    history = []
    logger = Logger(history)
    """,
        "logger.log(loss)",
    ),
    "step function": (
        """
    history = []
    def step(log):
        term = layer(x).sum()
        term.backward()
        log.append(term)  # here
    """,
        "step(history)",
    ),
    "step function with a local name": (
        """
    losses = []
    def step(log):
        losses = log
        term = layer(x).sum()
        term.backward()
        losses.append(term)  # here
    """,
        "step(losses)",
    ),
}


def edited(path, patch):
    source = path.read_text()
    for edit in sorted(patch.edits, key=lambda edit: edit.start, reverse=True):
        source = source[: edit.start] + edit.text + source[edit.end :]
    return support.write(path.parent, source, "edited.py", prelude="")


@pytest.mark.parametrize("way", FILLED)
def test_the_store_is_blamed_and_its_edit_ends_the_leak(way, tmp_path):
    helpers, call = FILLED[way]
    path = support.write(tmp_path, helpers + LOOP.format(call))
    (finding,) = support.watched(path).findings
    assert (finding.kind, finding.origin.line) == ("graph-leak", support.line_of(path, "# here"))
    after = support.watched(edited(path, finding.fixes[0].patches[0]))
    assert (after.error, after.kinds) == (None, [])


@pytest.mark.parametrize("name", ["terms", "history"])
def test_a_helper_that_also_collects_the_terms_of_a_loss_is_not_edited(name, tmp_path):
    helpers = f"""
    history = []
    def record(bucket, value):
        bucket.append(value)  # here
    def warm_up():
        {name} = []
        record({name}, nn.Linear(2, 1)(torch.randn(2)).sum())
        sum({name}).backward()
    warm_up()
    """
    path = support.write(tmp_path, helpers + LOOP.format("record(history, loss)"))
    (finding,) = support.watched(path).findings
    assert (finding.kind, finding.origin.line) == ("graph-leak", support.line_of(path, "# here"))
    assert finding.fixes[0].patches == []


def test_a_list_of_records_is_one_leak(watched):
    source = """
        class Record:
            def __init__(self, loss):
                self.loss = loss
        weight, records = torch.ones(1, requires_grad=True), []
        for step in range(60):
            records.append(Record(weight.exp()))
            records[-1].loss.backward()
    """
    (finding,) = watched(source).findings
    assert (finding.kind, finding.names[0]) == ("graph-leak", "records")


def test_the_search_for_the_line_keeps_no_tensor_alive():
    finder = stores.StoreFinder({})
    local = torch.ones(1)
    reference = weakref.ref(local)
    members.frame_variables(sys._getframe())
    finder.find("kept", lambda: 3)
    del local
    is_dead = reference() is None
    finder.stop()
    assert is_dead
