"""A loop that repeats records only the first node of each call. No finding may be the worse for it."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradsan
import support
from gradsan._torch import nodes, origins
from gradsan.observe import sampler
from gradsan.observe.graph.records import record_of
from gradsan.observe.graph.repeats import RepeatedCalls
from gradsan.session import current
from support import here

pytestmark = pytest.mark.usefixtures("each_way")


@pytest.fixture(autouse=True)
def brief_trace(monkeypatch):
    """All is recorded while a step is traced, and a small program is traced for long."""
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


def layers():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(2, 2), nn.Tanh())))


def note_pauses(monkeypatch):
    skip, paused = RepeatedCalls.skip, []
    monkeypatch.setattr(RepeatedCalls, "skip", lambda *given: paused.append(skip(*given)) or paused[-1])
    return paused


def inner_nodes(tensor):
    return [node for node in nodes.walk([tensor.grad_fn]) if type(node) is not nodes.ACCUMULATE_GRAD]


def test_unrecorded_nodes_know_their_line_and_step():
    first, second, unrecorded = layers(), layers(), 0
    with gradsan.watch():
        for step in range(150):
            hidden, one = first(torch.ones(1, 2)), here()
            between, two = hidden.sin(), here()
            out, three = second(between), here()
            found = [record_of(node) for node in sorted(inner_nodes(out), key=nodes.sequence)]
            assert [record.stack[0].line for record in found] == [one] * 12 + [two] + [three] * 12
            assert {record.span.index for record in found} == {step}
            unrecorded += origins.record_of(out.grad_fn.metadata) is None
            out.sum().backward()
    assert 120 < unrecorded < 148


def test_a_short_call_is_recorded_whole():
    model = layers()[:2]
    with gradsan.watch():
        for step in range(40):
            out = model(torch.ones(1, 2))
            assert step < 10 or origins.record_of(out.grad_fn.metadata)
            out.sum().backward()


def test_a_line_of_the_users_under_a_library_call_keeps_its_nodes():
    made = []

    class Own(nn.Module):
        def forward(self, x):
            made[:] = x.sin(), here()
            return made[0]

    model = nn.Sequential(layers(), Own())
    with gradsan.watch():
        for _ in range(80):
            model(torch.ones(1, 2)).sum().backward()
            assert record_of(made[0].grad_fn).stack[0].line == made[1]


def test_the_recording_resumes_after_an_exception_that_is_kept():
    model = layers().append(nn.Unflatten(0, (1, 1)))
    with gradsan.watch():
        for step in range(80):
            try:
                out, line = model(torch.ones(1 + (step == 70), 2)), here()
            except RuntimeError as error:
                kept, out = error, model[0].bias.sin()
            if step == 70:
                assert record_of(out.grad_fn) is None  # unknown, which is better than the line that raised
            else:
                assert record_of(out.grad_fn).stack[0].line == line
            out.sum().backward()
    assert kept.__traceback__


def test_no_tensor_lives_longer():
    model = layers()

    def forward():
        local = torch.ones(1, 2)
        return model(torch.ones(1, 2)), weakref.ref(local)

    with gradsan.watch():
        for _ in range(80):
            out, local = forward()
            assert local() is None
            out.sum().backward()


LOOP = """
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(2, 2), nn.Tanh())))
    optimizer, state, kept = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(1, 2), []
    for step in range(260):
        optimizer.zero_grad()
        state = model(state if step == {carry} else state.detach())
        if step == {overwrite}:
            state.mul_(2)
        state.sum().backward()
        optimizer.step()
        if step > {leak}:
            kept.append(state)
    for x in torch.ones({evaluate}, 1, 2):
        kept.append(model(x))
"""
HEALTHY = {"carry": -1, "overwrite": -1, "leak": 999, "evaluate": 0}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        *(({"carry": step}, "carried-state") for step in (5, 6, 7, 8, 13, 150, 155, 156)),
        ({"overwrite": 150}, "modified-in-place"),
        *(({"leak": step}, "graph-leak") for step in (0, 150)),
        ({"evaluate": 200}, "graph-leak"),
    ],
    ids=str,
)
def test_a_late_fault_is_told_as_if_all_were_recorded(fault, kind, tmp_path, monkeypatch):
    path = support.write(tmp_path, LOOP.format(**HEALTHY | fault))
    paused = note_pauses(monkeypatch)
    (found,) = support.watched(path).findings
    assert sum(paused) > 1 or fault == {"leak": 0}  # all is recorded while there may be a leak
    monkeypatch.setattr(RepeatedCalls, "skip", lambda *given: False)
    (expected,) = support.watched(path).findings
    assert found.kind == kind
    assert (found.message, found.origin, found.trigger) == (expected.message, expected.origin, expected.trigger)
    assert [event.site for event in found.events] == [event.site for event in expected.events]


def test_no_python_code_runs_in_a_finalizer():
    """A KeyboardInterrupt that was raised there would be swallowed."""
    model, entered, unrecorded = layers(), [], 0

    def on_event(frame, event, argument):
        if event == "call" and frame.f_back.f_code is forward.__code__:
            entered.append(frame.f_code.co_name)

    def forward():
        return model(torch.ones(1, 2))

    with gradsan.watch():
        for _ in range(20):
            sys.setprofile(on_event)
            out = forward()
            sys.setprofile(None)
            unrecorded += origins.record_of(out.grad_fn.metadata) is None
            out.sum().backward()
    assert unrecorded > 5 and set(entered) - {"__torch_function__"} == {"_wrapped_call_impl"}


def test_all_is_recorded_once_another_thread_runs_the_model():
    model = layers()

    def forward():
        return model(torch.ones(1, 2))

    with gradsan.watch(), ThreadPoolExecutor(1) as actor:
        for step in range(70):
            outputs = [actor.submit(forward).result()] if step > 60 else []
            outputs.append(forward())
            if step > 60:
                assert all(origins.record_of(out.grad_fn.metadata) for out in outputs)
            outputs[-1].sum().backward()


def test_a_frame_that_outlives_the_watch_switches_nothing_on():
    model = layers().append(nn.Unflatten(0, (1, 1)))
    with pytest.raises(RuntimeError) as caught, gradsan.watch():
        for step in range(20):
            model(torch.ones(1 + (step == 19), 2)).sum().backward()
    del caught
    gc.collect()
    assert not torch._C.is_anomaly_enabled()


def test_unrecorded_nodes_count_as_made():
    model = layers()
    with gradsan.watch():
        session = current.session()
        for step in range(50):
            kept = []
            for _ in range(8 if step == 49 else 1):
                kept.append(model(torch.ones(1, 2)))
            if step < 49:
                kept[0].sum().backward()
        assert origins.record_of(kept[0].grad_fn.metadata) is None
        assert session.recorder.nodes.made_in_span >= 64


def test_the_lines_of_an_unrecorded_call_count_as_run():
    def forward(x):
        x = x.sin().cos().tanh()
        return x.exp().sin().cos()

    weight = torch.ones(1, requires_grad=True)
    with gradsan.watch():
        session = current.session()
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(40):
            optimizer.zero_grad()
            out = forward(weight)
            out.backward()
            optimizer.step()
        assert origins.record_of(out.grad_fn.metadata) is None
        session.recorder.settle()
        assert set(session.history.last_made.values()) == {39}


def test_all_nodes_are_recorded_now_and_then():
    """So that a branch with as many nodes as the usual one is noticed."""
    model, recorded = layers(), []
    with gradsan.watch():
        for step in range(190):
            out = model(torch.ones(1, 2))
            if step > 130 and origins.record_of(out.grad_fn.metadata):
                recorded.append(step)
            out.sum().backward()
    assert recorded
