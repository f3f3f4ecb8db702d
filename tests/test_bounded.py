"""What gradsan remembers stops growing, even if each step has new code, new weights and a new optimizer."""

import gc
import sys
from collections import Counter, deque

import gradsan
import support
from gradsan.kinds.step_order.deciding import grads
from gradsan.model import history, tables
from gradsan.observe import stacks
from gradsan.observe.heap import members
from gradsan.session import current

STEP = """
layer = nn.Linear(2, 2)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
loss = layer(torch.randn(2)).tanh().sum()
loss.backward()
nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
optimizer.step()
optimizer.zero_grad()
loss.item(), layer.state_dict(), layer.eval()
kept.append(layer)
"""
LIMIT = 20


def is_gradsans(value):
    return str(type(value).__module__).startswith("gradsan.")


def attributes_of_gradsan():
    for value in filter(is_gradsans, gc.get_objects()):
        for name, item in members.attributes(value).items():
            yield f"{type(value).__name__}.{name}", item
    for module in [name for name in sys.modules if name.startswith("gradsan.")]:
        for name, item in vars(sys.modules[module]).items():
            yield f"{module}.{name}", item


def entries(table):
    inner = table.values() if isinstance(table, dict) else ()
    return max([len(table), *(len(item) for item in inner if isinstance(item, dict | list))])


def table_sizes():
    gc.collect()
    sizes = Counter()
    for name, item in attributes_of_gradsan():
        if isinstance(item, dict | set | list | deque):
            sizes[name] = max(sizes[name], entries(item))
    return sizes


def test_no_table_grows_with_the_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_LINES", LIMIT)
    monkeypatch.setattr(tables, "MOST_TENSORS", LIMIT)
    monkeypatch.setattr(grads, "_MOST_CALLS", LIMIT // 2)
    monkeypatch.setattr(history, "REMEMBERED", LIMIT)
    monkeypatch.setattr(history, "REMEMBERED_TRACE", LIMIT)
    monkeypatch.setattr(stacks, "_MOST_CODES_PER_FILE", LIMIT)
    namespace = {"kept": []}
    exec(support.PRELUDE, namespace)
    sizes = []
    with gradsan.watch(trace=True) as watch:
        for step in range(120):
            exec(compile("\n" * 10 * step + STEP, str(tmp_path / "generated.py"), "exec"), namespace)
            if step in (49, 119):
                current.session().recorder.settle()
                sizes.append(table_sizes())
    assert watch.notices == []
    growing = [name for name, size in (sizes[1] - sizes[0]).items() if size > 2 * LIMIT]
    assert growing == ["Provenance._by_memory"]  # it has the living tensors, which the program keeps
