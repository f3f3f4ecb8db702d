"""The kinds that follow a gradient into the weights."""

import pickle

import pytest
import torch

import forked
import gradsan
import support
from gradsan.fix.rewrite.patches import apply
from updates import CORRECT, FAULTY

CASES = [(kind, name) for kind, programs in FAULTY.items() for name in programs]
WITHOUT_EDIT = {
    "by a gradient that is never cleared",
    "a layer made in forward",
    "a weight that is clamped through .data",
    "a write through NumPy",
    "a checkpoint of one's own",
    "an average that is the model",
    "an average that is a shallow copy",
}


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_fault_is_found_at_its_line_and_its_edit_removes_it(kind, name, tmp_path):
    path = support.write(tmp_path, FAULTY[kind][name])
    outcome = support.watched(path)
    assert (outcome.error, outcome.kinds) == (None, [kind])
    assert outcome.findings[0].origin.line == support.line_of(path, "# here")
    patches = outcome.findings[0].fixes[0].patches
    assert bool(patches) is not (kind == "lost-update" or name in WITHOUT_EDIT)
    for patch in patches[:1]:
        path.write_text(apply(path.read_text(), patch.edits))
        edited = support.watched(path)
        assert (edited.error, edited.kinds) == (None, [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_is_left_alone(name, tmp_path):
    path = support.write(tmp_path, CORRECT[name])
    outcome = support.watched(path)
    assert (outcome.error, outcome.kinds, outcome.printed) == (None, [], support.execute(path)[1])


def test_a_clip_says_by_how_much_the_update_is_off(watched):
    (finding,) = watched(FAULTY["ineffective-clip"]["before unscaling"]).findings
    assert finding.figures == {"factor": 1 / 1024}
    source = """
        weight = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(6):
            optimizer.zero_grad()
            nn.utils.clip_grad_norm_([weight], 0.5)
            (3 * weight).sum().backward()
            optimizer.step()
    """
    assert watched(source).findings[0].figures == {"factor": 12}


def test_an_error_and_a_warning_of_a_watched_function_are_as_without_gradsan():
    def outcome():
        with support.all_warnings() as warnings:
            torch.nn.utils.clip_grad_norm_((weight for weight in ()), 1.0)
        with pytest.raises(RuntimeError) as raised:
            torch.nn.Linear(1, 1).load_state_dict({})
        return [(str(one.message), one.filename) for one in warnings], [entry.name for entry in raised.traceback]

    plain = outcome()
    with gradsan.watch():
        assert outcome() == plain


def test_watched_functions_can_be_pickled():
    with gradsan.watch():
        for function in (torch.save, torch.nn.utils.clip_grad_norm_, torch.nn.Module.eval):
            assert pickle.loads(pickle.dumps(function)) is function


def test_watched_functions_add_no_graph_and_no_break(tmp_path):
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model, graphs = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), []
        wrapper = nn.parallel.DistributedDataParallel(model)
        @torch.compile(backend=lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph)
        def work(x):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            parts = [torch.empty_like(x)]
            dist.all_gather(parts, x * 2)
            model.eval()
            y = model(parts[0]) + model.state_dict()["0.bias"]
            model.float()
            return y * 2
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            work(torch.ones(2))
        print("result", graphs)
    """
    support.write(tmp_path, source)
    plain, (done, report) = forked.python("main.py", cwd=tmp_path), forked.run("main.py", cwd=tmp_path)
    assert (done.stdout, report["notices"]) == (plain.stdout, []) and plain.returncode == 0
