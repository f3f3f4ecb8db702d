"""gradsan.memory, `gradsan memory` and the note on an out-of-memory error. The oracle is saved_tensors_hooks."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import forked
import gradsan
import support
from networks import Decoder, ResNet, Unrolled, loss_of, saved_by_module

MODELS = {"decoder": Decoder, "resnet": ResNet, "lstm": Unrolled}
CHECKPOINTED = {"reentrant": partial(Decoder, reentrant=True), "not reentrant": partial(Decoder, reentrant=False)}


def by_module(memory):
    names = {"(outside any module)": None}
    return {"" if "itself" in row.name else names.get(row.name, row.name): row.bytes for row in memory.by_module}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS | CHECKPOINTED)
def test_each_module_has_the_bytes_that_hooks_see(name, autocast):
    model = (MODELS | CHECKPOINTED)[name]()
    forward = torch.autocast("cpu", enabled=autocast)(lambda: loss_of(model))
    with gradsan.watch():
        loss = forward()
    memory, expected = gradsan.memory(loss, model), saved_by_module(model, forward)
    assert by_module(memory) == expected
    for rows in (memory.by_line, memory.by_module, memory.by_op):
        sizes = [row.bytes for row in rows]
        assert sum(sizes) == memory.saved_bytes == expected.total() and sizes == sorted(sizes, reverse=True)
    assert by_module(gradsan.memory(loss)) == expected  # it finds the model itself


@pytest.mark.parametrize("name", MODELS)
def test_unwatched_the_total_is_right_and_no_module_is_guessed(name):
    model = MODELS[name]()
    memory = gradsan.memory(loss_of(model), model)
    assert memory.saved_bytes == saved_by_module(model, lambda: loss_of(model)).total()
    assert memory.by_module == memory.repeated == memory.checkpointing == [] and "no table by module" in str(memory)


def test_late_in_a_watched_loop_the_modules_are_right_or_absent():
    model = Decoder(hidden=(8, 16))
    expected, tables = saved_by_module(model, lambda: loss_of(model)), []
    with gradsan.watch():
        for _ in range(14):
            loss = loss_of(model)
            tables.append(by_module(gradsan.memory(loss, model)))
            loss.backward()
    assert tables[0] == expected and all(table in (expected, {}) for table in tables)


def test_repeated_blocks_are_added_up():
    model = Decoder()
    with gradsan.watch():
        loss = loss_of(model)
    memory, expected = gradsan.memory(loss, model), saved_by_module(model, lambda: loss_of(model))
    in_attention = sum(size for name, size in expected.items() if name and ".attn" in name)
    (row,) = [row for row in memory.repeated if row.name == "h.*.attn"]
    assert (row.bytes, row.blocks) == (in_attention, 6)
    assert f"{in_attention / expected.total():.0%}  all 6 together" in str(memory)
    assert f"({memory.by_op[0].tensors[0].bytes / memory.by_op[0].bytes:.0%} of this row)" in str(memory)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_input_that_is_a_leaf_counts_and_a_weight_does_not(reentrant):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(100, 8, requires_grad=True)
    bare = torch.ones(8, requires_grad=True)
    optimizer = torch.optim.SGD([bare], lr=0.1)

    def forward():
        return (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)) * bare

    expected = saved_by_module(model, forward).total() - bare.nbytes
    assert gradsan.memory(forward(), model).saved_bytes == expected == 2 * x.nbytes
    del optimizer


def test_a_line_is_named_with_its_op_shape_and_dtype():
    x = torch.ones(256, 4, requires_grad=True)
    with gradsan.watch():
        small = x[0].tanh()
        large, line = x.double().exp(), support.here()
    memory = gradsan.memory(large[0].sin().sum() + small.sum())  # the slice holds no more than its base
    assert [(row.name.rpartition(":")[2], row.bytes) for row in memory.by_line] == [
        (str(line), 8192),
        (str(line - 1), 16),
    ]
    assert "Exp saves its result: float64 [256, 4]" in str(memory)


def test_what_a_checkpoint_would_release_is_what_one_does_release():
    model = Decoder()
    with gradsan.watch():
        before = gradsan.memory(loss_of(model), model)
    foretold = {row.name: row.bytes for row in before.checkpointing}
    wrapped = nn.Sequential(nn.Sequential(model))
    with gradsan.watch():
        assert gradsan.memory(loss_of(model), wrapped).checkpointing[0].name.startswith("0.0.h.")
    for name in ("h.2", "h.3.mlp", "h.4.attn"):
        module = model.get_submodule(name)
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        assert before.saved_bytes - saved_by_module(model, lambda: loss_of(model)).total() == foretold[name]
        del module.forward


def test_offloaded_saves_count_and_measuring_changes_nothing():
    x = torch.ones(100, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        loss = x.exp().sum()
    assert gradsan.memory(loss).saved_bytes == 400
    loss.backward()
    assert torch.equal(x.grad, x.detach().exp()) and "before backward()" in str(gradsan.memory(loss))


def test_bad_input():
    with pytest.raises(TypeError, match="item"):
        gradsan.memory(1.0)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        gradsan.memory(nn.Linear(1, 1).weight.sum(), "net")


TRAINING = """
    model, outputs = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256)), []
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 61):
        y = model(torch.randn(64 if step == 23 else 8, 4))
        loss = y.exp().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        outputs.append(y.detach())
    print("result", loss.item())
"""


def test_the_command_finds_the_peak_and_what_grows(tmp_path):
    support.write(tmp_path, TRAINING)
    done = forked.cli("memory", "--json", "report.json", "main.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, forked.python("main.py", cwd=tmp_path).stdout)
    memory = json.loads((tmp_path / "report.json").read_text())["memory"]
    assert (memory["step"], memory["saved_bytes"]) == (23, 4 * 64 * (4 + 256 + 256))
    assert {row["name"]: row["bytes"] for row in memory["by_module"]} == {
        "0": 1024,
        "1": 65536,
        "(outside any module)": 65536,
    }
    weights = 4 * (5 * 256 + 257 * 256)
    assert (memory["parameter_bytes"], memory["gradient_bytes"]) == (weights, weights)
    assert memory["optimizer_bytes"] == 2 * weights + 4 * 4
    assert (memory["outliving"][0]["name"], memory["outliving"][0]["bytes_per_step"]) == ("outputs", 8192)
    assert "grows by 8.0 KiB a step" in done.stderr
    assert "loss = y.exp().mean()" in forked.cli("report", "report.json", cwd=tmp_path).stderr


def test_steps_stops_the_program_and_says_so(tmp_path):
    support.write(tmp_path, TRAINING)
    done = forked.cli("memory", "--steps", "3", "--html", "page.html", "main.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "") and "16.1 KiB for backward" in done.stderr
    for shown in (done.stderr, (tmp_path / "page.html").read_text("utf-8")):
        assert "--steps stopped the program after 3 steps" in shown and "watched 3 backward calls" in shown
        assert "4 steps" not in shown


def test_an_out_of_memory_error_gets_the_top_lines(tmp_path):
    source = """
        x = torch.ones(2**18, requires_grad=True)
        small = x[:10].tanh()
        large = x.exp().exp()
        torch.empty(2**50)
    """
    support.write(tmp_path, source)
    done, report = forked.run("main.py", cwd=tmp_path)
    traceback = done.stderr[done.stderr.index("can't allocate memory") : done.stderr.index("the run crashed")]
    assert done.returncode == 1 and traceback.index("2.0 MiB") < traceback.index("large =") < traceback.index("small =")
    assert report["memory"]["saved_bytes"] == 2**21 + 40


@pytest.mark.parametrize("kept", ["y", "loss"])
def test_a_leak_says_if_detach_would_leave_most_of_it(kept, watched):
    (finding,) = watched(TRAINING.replace("y.detach()", kept).replace("step == 23", "False")).findings
    stays = 8192 if kept == "y" else 4
    assert finding.figures["bytes_per_step"] == finding.figures["bytes_per_step_if_detached"] == stays
    assert any("detach() will not stop" in note for note in finding.notes) is (kept == "y")


def test_only_the_largest_of_many_variables_are_listed(tmp_path):
    source = """
        weight = torch.ones(1, requires_grad=True)
        for size in range(1, 31):
            globals()[f"kept_{size}"] = (weight * torch.ones(size)).exp()
        for _ in range(3):
            weight.exp().backward()
    """
    forked.cli("memory", "--json", "report.json", support.write(tmp_path, source), cwd=tmp_path)
    rows = json.loads((tmp_path / "report.json").read_text())["memory"]["outliving"]
    assert rows[0]["name"] == "kept_30"
    assert len(rows) < 20
