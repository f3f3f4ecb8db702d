"""Where nodes come from, by whichever way this PyTorch offers, and that recording leaves no trace."""

import contextlib
import gc
import inspect
import pickle
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.fx.traceback
from torch.utils.checkpoint import checkpoint

import gradsan
import support
from gradsan.observe.graph.records import record_of
from gradsan.observe.heap import holders
from gradsan.session.session import Session
from support import here

pytestmark = pytest.mark.usefixtures("each_way")


def test_a_node_knows_its_line_in_every_step():
    layer = torch.nn.Linear(2, 2)
    with gradsan.watch():
        for step in range(40):
            y, line = layer(torch.ones(2)), here()
            record = record_of(y.grad_fn)
            assert (record.stack[0].file, record.stack[0].line, record.span.index) == (__file__, line, step)
            y.sum().backward()


def test_other_threads_are_recorded():
    made = []
    with gradsan.watch():
        thread = threading.Thread(target=lambda: made.append((torch.ones(1, requires_grad=True).sin(), here())))
        thread.start()
        thread.join()
    assert record_of(made[0][0].grad_fn).stack[0].line == made[0][1]


def state_of_torch():
    return [
        torch.autograd._engine_run_backward,
        torch.autograd.graph._engine_run_backward,
        torch.fx.traceback.format_stack,
        torch.set_anomaly_enabled,
        torch.is_anomaly_enabled,
        torch._C.is_anomaly_enabled(),
        torch._C.is_anomaly_check_nan_enabled(),
        torch.optim.Optimizer.add_param_group,
        list(warnings.filters),
        dict(inspect.getmodule(torch.optim.Optimizer)._global_optimizer_post_hooks),
        threading.Thread._bootstrap_inner,
        list(warnings.filters),
    ]


def test_everything_is_restored_also_after_an_error():
    before = state_of_torch()
    with pytest.raises(RuntimeError) as caught, gradsan.watch(nan=True), gradsan.watch():
        y = torch.ones(1, requires_grad=True).exp()
        y.backward()
        y.backward()
    assert state_of_torch() == before
    assert record_of(torch.ones(1, requires_grad=True).sin().grad_fn) is None
    assert type(caught.value) is RuntimeError
    assert str(caught.value).startswith("Trying to backward")
    assert "error[shared-graph]" in caught.value.__notes__[0]


def test_no_tensor_or_graph_lives_longer():
    weight = torch.ones(3, requires_grad=True)

    def step():
        hidden = weight.exp()
        (slope,) = torch.autograd.grad(hidden.sin().sum(), weight, create_graph=True)
        loss = slope.sum()
        loss.backward()
        references = [weakref.ref(tensor) for tensor in (hidden, slope, loss)]
        del hidden, slope, loss
        return [reference() for reference in references]

    gc.disable()
    try:
        with gradsan.watch():
            assert [step() for _ in range(8)] == [[None] * 3] * 8
    finally:
        gc.enable()


def test_errors_get_no_extra_warning():
    with support.all_warnings() as seen, gradsan.watch():
        y = torch.ones(1, requires_grad=True).exp()
        y.backward()
        with pytest.raises(RuntimeError):
            y.backward()
    assert seen == []


def test_the_users_anomaly_mode_works_and_does_not_stop_the_recording():
    x = torch.zeros(1, requires_grad=True)
    with support.all_warnings() as seen, gradsan.watch():
        assert not torch.is_anomaly_enabled()
        with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="returned nan"):
            y = x.sqrt() * 0
            y.backward()
        torch.autograd.set_detect_anomaly(False)
        assert record_of(y.grad_fn) is not None and record_of(x.sin().grad_fn) is not None
    assert any("y = x.sqrt() * 0" in str(warning.message) for warning in seen)


def test_a_deep_graph_is_watched_diagnosed_and_destroyed(tmp_path):
    program = """
        y = torch.ones(1, requires_grad=True).exp()
        for _ in range(120_000):
            y = y + 1
        y.backward()
        try:
            y.backward()
        except RuntimeError:
            del y
        print("destroyed")
    """
    done, report = support.run(support.write(tmp_path, program), cwd=tmp_path)
    assert (done.returncode, done.stdout, report["notices"]) == (0, "destroyed\n", [])
    assert [(f["kind"], f["names"][0], f["severity"]) for f in report["findings"]] == [("shared-graph", "y", "warning")]


def test_the_profiler_sees_only_the_programs_ops():
    def ops():
        x, weight = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        with torch.profiler.profile() as profile:
            (x * weight).sum().backward(inputs=[x])
        return sorted(event.name for event in profile.events() if event.name.startswith("aten::"))

    plain = ops()
    with gradsan.watch():
        assert ops() == plain


def test_the_stand_ins_can_be_pickled():
    with gradsan.watch():
        assert pickle.loads(pickle.dumps(torch.is_anomaly_enabled)) is torch.is_anomaly_enabled


@pytest.mark.parametrize("nan", [False, True])
def test_unusual_leaves_do_not_end_the_watching(nan):
    with gradsan.watch(nan=nan) as watch:
        for leaf in (torch.ones(3)._neg_view(), torch.ones(3).to(torch.float8_e4m3fn)):
            leaf.requires_grad_()
            for _ in range(4):
                leaf.grad = None
                leaf.float().exp().sum().backward()
    assert watch.notices == []


def test_a_checkpointed_inner_gradient_dies_beside_another_thread():
    weight, made, done = torch.ones(2, requires_grad=True), [], threading.Event()

    def force(x):
        made.append(weakref.ref((inner := (x * weight).sin()).untyped_storage()))
        return torch.autograd.grad(inner.exp().sum(), x, create_graph=True)[0]

    with gradsan.watch():
        (other := threading.Thread(target=lambda: (weight * 2, done.wait()))).start()
        for _ in range(10):
            checkpoint(force, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
        done.set()
        other.join()
    gc.collect()
    assert not any(reference() for reference in made)


def test_many_threads_train_and_fork_undisturbed(tmp_path):
    program = """
        import gc, os, sys, threading
        sys.setswitchinterval(1e-5)
        def train():
            w = torch.ones(4, 4, requires_grad=True)
            optimizer = torch.optim.SGD([w], 0.01)
            for _ in range(40):
                optimizer.zero_grad()
                (torch.ones(3, 4) @ w).tanh().pow(2).sum().backward()
                optimizer.step()
            finished.append(w)
        finished, children = [], []
        train()
        threads = [threading.Thread(target=train) for _ in range(16)]
        for thread in threads:
            thread.start()
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            children.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        for thread in threads:
            thread.join()
        print(len(finished), sum(children))
    """
    done, report = support.run(support.write(tmp_path, program), cwd=tmp_path)
    assert (done.stdout, report["notices"], report["findings"]) == ("17 16\n", [], [])


def test_an_error_that_repeats_is_diagnosed_once_and_another_at_its_line_anew(monkeypatch):
    explain, explained = Session.explain, []
    monkeypatch.setattr(Session, "explain", lambda *given: explained.append(1) or explain(*given))
    weight = torch.ones(2, requires_grad=True)
    with gradsan.watch() as watch:
        for step in range(20):
            y = weight.exp()
            y.add_(1) if step == 19 else y.sum().backward()
            with pytest.raises(RuntimeError) as caught:
                y.mean().backward()
            assert "error[" in caught.value.__notes__[0]
    assert len(explained) == 2 and {finding.kind for finding in watch.findings} == {"shared-graph", "modified-in-place"}


def test_an_exception_through_a_traced_op_keeps_nothing_alive():
    gc.disable()
    try:
        with gradsan.watch():
            reference = weakref.ref(operand := torch.ones(2, requires_grad=True).exp())
            with contextlib.suppress(RuntimeError):
                operand.view(3)
            del operand
            assert reference() is None
    finally:
        gc.enable()


def test_a_brief_glance_finds_a_local_state_among_many_globals():
    names = {f"clutter{i}": [[i], [i]] for i in range(2000)} | {"holders": holders, "sys": sys}
    exec("def glance(memory): return holders.search([sys._getframe()], holders.BRIEF)", names)
    heap = names["glance"]({"state": torch.ones(1)})
    assert heap.gave_up and [str(heap.holder(link)) for link in heap.tensors] == ["memory['state']"]


def test_a_finding_is_handed_to_the_watch_around_and_printed_once(capfd):
    hidden = torch.ones(1, requires_grad=True) * 2
    with support.all_warnings(), gradsan.watch() as outer, gradsan.watch():
        print(hidden.grad)
    assert capfd.readouterr().err.count("warning[non-leaf-grad]") == 1
    assert [finding.kind for finding in outer.findings] == ["non-leaf-grad"]


def test_an_error_that_the_program_outlives_becomes_a_warning():
    weight = torch.ones(1, requires_grad=True)
    with gradsan.watch() as watch:
        loss = weight.exp()
        loss.backward()
        with pytest.raises(RuntimeError):
            loss.backward()
        assert watch.findings[0].severity == "error"
        weight.exp().backward()
        assert watch.findings[0].severity == "warning"


def test_a_pass_that_gradsan_refuses_to_begin_is_diagnosed():
    with gradsan.watch() as watch:
        hidden = torch.ones(1, requires_grad=True).exp()
        hidden.sin().backward()
        with pytest.raises(RuntimeError, match="cannot run"):
            gradsan.backward(hidden.cos(), keep=[hidden])
    assert [finding.kind for finding in watch.findings] == ["shared-graph"]


def test_a_new_watch_reads_an_edited_file_again(watched):
    for name in ("first", "second"):
        (finding,) = watched(f"{name} = torch.ones(1, requires_grad=True) * 2\n{name}.grad").findings
        assert any(name in event.source for event in finding.events)
