"""gradsan fix, run for real, and the edits of the programs with known answers."""

import ast
import os
import re
import shutil
import subprocess
import sys

import mistakes
import pytest

import forked
import support
from gradsan._torch import saves
from gradsan.fix.rewrite.patches import apply
from gradsan.fix.workspace import Workspace
from gradsan.model.errors import UsageError
from known import EDITED, copy, printed_edits

ANOTHER_VALID_EDIT = {"fmri_sequence_classifier", "gaussian_splat_poses", "running_whitening_layer"}
ANOTHER_VALID_EDIT |= {"decay_groups_miss_one", "handmade_batch_norm"}


def paste(patch):
    """Gives the texts that the files had."""
    texts = {file: support.Path(file).read_text() for file in patch.digests}
    for file, text in texts.items():
        support.Path(file).write_text(apply(text, [edit for edit in patch.edits if edit.file == file]))
    return texts


def mended(path, rounds=4, *, is_pasted=False, **options):
    """The outcome with the first offered edits that leave no finding, or None.

    The edit that a report prints first may bring another finding to light, but must raise nothing else.
    """
    outcome = support.watched(path, **options)
    if is_pasted and outcome.error:
        assert any(finding.raises for finding in outcome.findings), outcome.error
    if not (outcome.findings and rounds):
        return None if outcome.findings or outcome.error else outcome
    printed = printed_edits(outcome.findings[0])
    for fix in outcome.findings[0].fixes:
        assert fix.changes or not fix.patches
        for patch in fix.patches:
            assert not any(re.fullmatch(r"\+ +(pass|(\S+) = \2)", row) for row in patch.preview)
            assert all(support.Path(file).is_relative_to(path.parent) for file in patch.digests)
            texts = paste(patch)
            if result := mended(path, rounds - 1, is_pasted=patch in printed[:1], **options):
                return result
            for file, text in texts.items():
                support.Path(file).write_text(text)
    return None


@pytest.fixture(autouse=True)
def no_stale_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize("name", EDITED)
def test_an_offered_edit_gives_the_references_result(name, tmp_path):
    if name == "frame_interpolation" and not saves.CAN_PEEK:
        pytest.skip("one of several saves in a list cannot be reached")
    reference = support.results(support.execute(copy(name, tmp_path / "reference", "fixed.py"))[1])
    outcome = mended(copy(name, tmp_path / "work"))
    assert (support.results(outcome.printed) == reference) is (name not in ANOTHER_VALID_EDIT)


def test_an_edit_that_is_found_with_every_step_traced_runs(tmp_path):
    reference = support.execute(copy("box_head_late_unfreeze", tmp_path / "reference", "fixed.py"))[1]
    assert mended(copy("box_head_late_unfreeze", tmp_path / "work"), trace=True).printed == reference


def test_writes_are_mended_where_they_are(tmp_path):
    mended(path := copy("face_coefficient_vae", tmp_path / "work"))
    assert path.read_text() == copy("face_coefficient_vae", tmp_path / "reference", "fixed.py").read_text()


@pytest.mark.parametrize("name", mistakes.AS_A_MAINTAINER_WOULD)
def test_the_printed_edit_is_the_one_that_a_maintainer_would_make(name, tmp_path):
    wrong, right = mistakes.versions(name)
    path = support.write(tmp_path, wrong)
    paste(support.watched(path).findings[0].fixes[0].patches[0])
    assert ast.dump(ast.parse(path.read_text())) == ast.dump(ast.parse(support.PRELUDE + right))
    outcome = support.watched(path)
    assert (outcome.error, outcome.kinds) == (None, [])


def test_a_trunk_that_would_get_its_own_result_is_not_run_again(watched):
    wrong, _ = mistakes.versions("a trunk with two optimizers")
    (finding,) = watched(wrong.replace("h = model(x)", "h = x = model(x)")).findings
    assert [(fix.kind, fix.patches) for fix in finding.fixes] == [("recompute", [])]


@pytest.mark.parametrize("rows", [4, 4096])
def test_retaining_much_memory_comes_with_what_keep_would_free(rows, watched):
    (finding,) = watched(f"""
        weight = torch.ones({rows}, 1024, requires_grad=True)
        trunk = weight.exp()
        first, second = trunk.tanh().sum(), trunk.sin().sum()
        first.backward()
        second.backward()
    """).findings
    (retain,) = [fix for fix in finding.fixes if fix.kind == "retain"]
    advice = "keeps 16.0 MiB that the second call does not need. gradsan.backward(..., keep=[trunk])"
    assert advice in retain.effect if rows > 4 else "keep=" not in retain.effect


@pytest.mark.parametrize("name", mistakes.MISTAKES)
def test_a_mistake_is_edited_into_the_correct_programs_result(name, tmp_path):
    if "Lightning" in name:
        pytest.importorskip("lightning")
    wrong, right = mistakes.versions(name)
    (reference,) = support.results(support.execute(support.write(tmp_path, right, "right.py"))[1])
    assert support.results(mended(support.write(tmp_path, wrong)).printed) == [reference]


def fix(*arguments, cwd):
    return forked.cli("fix", *arguments, cwd=cwd, text=False)


def test_the_diff_applies_and_write_keeps_the_files_form(tmp_path):
    lines = [
        "# coding: utf-8",
        "from torch import nn",
        "class Net(nn.Linear):",
        "\tétat = 0  # 状态",
        "\tdef forward(self, x):",
    ]
    lines += ["\t\tself.état = (super().forward(x) + self.état).tanh()", "\t\treturn self.état * 2"]
    main = "from net import Net\nnet = nn.Sequential(Net(2, 2))\nfor x in torch.ones(9, 2):\n net(x).sum().backward()"
    original = b"\xef\xbb\xbf" + "\r\n".join(lines).encode()
    for folder in (ours := tmp_path / "a b", theirs := tmp_path / "git"):
        folder.mkdir()
        (folder / "net.py").write_bytes(original)
        (folder / "net.py").chmod(0o751)
        support.write(
            folder,
            main,
        )
    shown = fix("main.py", cwd=ours)
    assert (shown.returncode, (ours / "net.py").read_bytes()) == (0, original)
    assert b"Gradients then stop" in shown.stdout
    subprocess.run(["git", "apply"], input=shown.stdout, cwd=theirs, check=True)
    assert fix("--write", "main.py", cwd=ours).returncode == 0
    written = (ours / "net.py").read_bytes()
    assert written == (theirs / "net.py").read_bytes() != original
    assert written.startswith(b"\xef\xbb\xbf") and b"\n" not in written.replace(b"\r\n", b"")
    assert (ours / "net.py").stat().st_mode & 0o777 == 0o751
    again = fix("--write", "main.py", cwd=ours)
    assert (again.returncode, again.stdout, (ours / "net.py").read_bytes()) == (0, b"", written)
    assert sorted(os.listdir(ours)) in (["main.py", "net.py"], ["__pycache__", "main.py", "net.py"])


def test_an_endless_program_is_stopped_and_a_second_fault_is_fixed(tmp_path):
    source = """
        cell, state, history = nn.RNNCell(2, 4), torch.zeros(1, 4), []
        for step in range(10**9):
            state = cell(torch.ones(1, 2), state)
            loss = state.pow(2).sum()
            loss.backward()
            history.append(loss)
    """
    path = support.write(tmp_path, source)
    done = fix("--write", "main.py", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.index(b"scratch layer") < done.stderr.index(b"running it")
    assert "history.append(loss.detach())" in path.read_text() and "state = state.detach()" in path.read_text()
    assert b"nothing to fix in 100 steps" in fix("--steps", "100", "main.py", cwd=tmp_path).stderr


def test_an_edit_that_costs_a_parameter_its_gradient_is_rejected(tmp_path):
    source = """
        class Cell(nn.Linear):
            def forward(self, x):
                self.state = (super().forward(x) + self.state).tanh()
                return self.state * 2
        model, first = nn.Sequential(Cell(2, 2)), nn.Parameter(torch.zeros(2))
        model[0].state = first[:]
        optimizer = torch.optim.SGD([*model.parameters(), first], lr=0.1)
        for x in torch.randn(9, 2):
            model(x).sum().backward()
            optimizer.step()
    """
    support.write(tmp_path, source)
    done = fix("main.py", cwd=tmp_path)
    assert b"would get no gradient" in done.stderr
    assert b"self.state.detach()" not in done.stdout


def test_a_fix_that_was_rejected_is_not_advised(tmp_path):
    source = """
        trunk, first, second = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*trunk.parameters(), *first.parameters(), *second.parameters()], lr=0.1)
        for x in torch.randn(9, 4, 2):
            x = trunk(x).tanh()
            optimizer.zero_grad()
            first(x).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            second(x).pow(2).mean().backward()
            optimizer.step()
    """
    support.write(tmp_path, source)
    done = fix("main.py", cwd=tmp_path)
    shown = " ".join(done.stderr.decode().split())
    assert (done.returncode, done.stdout) == (1, b"")
    assert "fix Compute `x` again" in shown and "or Add the losses" not in shown
    assert re.search(r'note An edit for "Add the losses[^"]*" was tried and rejected: \w', shown)


def test_a_flag_chooses_between_rival_fixes(tmp_path):
    path = copy("passenger_forecast", tmp_path)
    both = fix("main.py", cwd=tmp_path)
    assert b"detach()" in both.stdout and b"--prefer reset" in both.stderr and b"zeros_like" in both.stderr
    shutil.copy(path, tmp_path / "other.py")
    took = fix("--write", "other.py", cwd=tmp_path).stderr
    assert b"it took detach" in took and b"run again with --prefer reset" in took
    assert b"cannot tell" not in fix("--write", "--prefer", "reset", "main.py", cwd=tmp_path).stderr
    assert "zeros_like" in path.read_text()


def test_without_a_safe_edit_nothing_changes(tmp_path):
    before = (path := copy("object_coordinate_bins", tmp_path)).read_bytes()
    done = fix("--write", "main.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, path.read_bytes()) == (1, b"", before)
    assert b"error[no-graph]" in done.stderr
    path.write_text("import torch\n1 / 0")
    failed = fix("main.py", cwd=tmp_path)
    assert failed.returncode == 2 and b"ZeroDivisionError" in failed.stderr


def test_spawned_workers_run_the_patched_text(tmp_path):
    body = "".join(f"    {line}\n" for line in support.CARRIED.strip("\n").splitlines())
    support.write(tmp_path, f"def work(rank):\n{body}if __name__ == '__main__':\n    torch.multiprocessing.spawn(work)")
    assert b"+            state = state.detach()" in fix("main.py", cwd=tmp_path).stdout


MODES = """
    import sys
    mode = sys.argv[1]
    core = {"lstm": nn.LSTM, "gru": nn.GRU, "mlp": nn.Linear}[mode](4, 4)
    if mode != "mlp":
        h = None
    for step in range(20):
        x = torch.randn(3, 2, 4)
        if mode == "mlp":
            y = core(x)
        else:
            y, h = core(x, h)
        y.pow(2).mean().backward()
        RIGHT
    print("result", sum(p.grad.sum().item() for p in core.parameters()))
"""


def test_an_edit_leaves_the_programs_other_modes_working(tmp_path):
    right = 'h = None if mode == "mlp" else h.detach() if mode == "gru" else (h[0].detach(), h[1].detach())'
    support.write(tmp_path, MODES.replace("RIGHT", right), "right.py")
    support.write(tmp_path, MODES.replace("RIGHT", "pass"))
    assert fix("--write", "main.py", "lstm", cwd=tmp_path).returncode == 0
    for mode in ("lstm", "gru", "mlp"):
        ours, theirs = (forked.python(name, mode, cwd=tmp_path).stdout for name in ("main.py", "right.py"))
        assert ours == theirs != ""


def test_two_lines_with_the_same_fault_are_both_mended(tmp_path):
    source = """
        first, norm, layer = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)
        h = first(torch.randn(2, 4))
        h += layer(norm(h))
        h += layer(norm(h)).tanh()
        h.pow(2).mean().backward()
        print("result", first.weight.grad.sum().item())
    """
    path = support.write(tmp_path, source)
    done = fix("--write", "main.py", cwd=tmp_path)
    assert b"step 1: same loss; same gradients for 6 of 6 parameters" in done.stdout
    assert path.read_text() == support.write(tmp_path, source.replace("h +=", "h = h +"), "right.py").read_text()


@pytest.fixture
def two_files(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_bytes(b"old")
    return paths, Workspace(dict.fromkeys(map(str, paths), b"old"), dict.fromkeys(map(str, paths), b"new"))


def test_write_refuses_a_file_that_has_changed(two_files, tmp_path):
    (first, second), workspace = two_files
    second.write_bytes(b"mine")
    with pytest.raises(UsageError, match=r"b\.py has changed"):
        workspace.write()
    assert (first.read_bytes(), second.read_bytes(), len(os.listdir(tmp_path))) == (b"old", b"mine", 2)


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_write_leaves_every_file_as_it_was(accident, two_files, tmp_path, monkeypatch):
    (paths, workspace), replace = two_files, os.replace

    def failing(source, target):
        if target.endswith("b.py"):
            raise accident
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises((KeyboardInterrupt, UsageError)):
        workspace.write()
    assert ([path.read_bytes() for path in paths], len(os.listdir(tmp_path))) == ([b"old", b"old"], 2)


def test_installed_packages_are_never_edited(tmp_path):
    (package := tmp_path / "site-packages").mkdir()
    shutil.move(support.write(tmp_path, support.CARRIED, "library.py"), package)
    support.write(tmp_path, "import sys\nsys.path.append('site-packages')\nimport library")
    done = fix("main.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, b"")


UNSAFE = {
    "adversaries with one forward pass": """
        G, D = nn.Linear(2, 2), nn.Linear(2, 1)
        for_g, for_d = torch.optim.SGD(G.parameters(), lr=0.1), torch.optim.SGD(D.parameters(), lr=0.1)
        score = D(G(torch.ones(4, 2)))
        d_loss, g_loss = F.softplus(score).mean(), F.softplus(-score).mean()
        d_loss.backward()
        for_d.step()
        for_g.zero_grad()
        g_loss.backward()
        for_g.step()
    """,
}


@pytest.mark.parametrize("name", UNSAFE)
def test_no_edit_is_offered_that_would_run_and_compute_something_else(name, watched):
    (finding,) = watched(UNSAFE[name]).findings
    assert finding.fixes and not any(fix.patches for fix in finding.fixes)


def test_lists_that_are_used_together_are_emptied_together_and_a_log_beside_them_is_not(watched):
    far_below = "\n" * 30
    source = f"""
        policy = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
        scores = []
        rewards = []
        log = []
        for episode in range(3):
            for x in torch.randn(4, 2):
                scores.append(policy(x).tanh())
                rewards.append(x[0])
                log.append(x[1])
            optimizer.zero_grad()
            (torch.cat(scores) * torch.stack(rewards)).sum().backward()
            optimizer.step(){far_below}
            print(sum(log))
    """
    (finding,) = watched(source).findings
    added = [row for row in finding.fixes[0].patches[0].preview if row.startswith("+")]
    assert added == ["+ scores.clear()", "+ rewards.clear()"]
