"""`gradsan compare` on real command lines."""

import json
import shutil
import subprocess
import sys

import pytest

import forked
import support
from gradsan.compare import baselines, command_lines, revisions
from gradsan.model.errors import UsageError
from gradsan.report import page, storage

PYTHON = sys.executable
TRAINING = """
    import os, sys
    import torch.distributed as dist
    way, ranks = os.environ.get("WAY", ""), int(os.environ.get("WORLD_SIZE", 1))
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Dropout(0.2 * ("dropout" in way)), nn.Linear(9, 3))
    if ranks > 1:
        dist.init_process_group("gloo")
    if "fsdp1" in way:
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="orig" in way)
    elif "fsdp2" in way:
        from torch.distributed.fsdp import fully_shard
        fully_shard(model[0]), fully_shard(model)
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    if "compiled" in way:
        model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled="scaler" in way)
    torch.rand(7 * ("shifted" in way))
    parts = 2 if "parts" in way else 1
    for batch in torch.randn(1000, 8, 6, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        for x in batch[int(os.environ.get("RANK", 0)) :: ranks].chunk(parts):
            scores = model(x)
            scores = scores * 1.1 if "bug" in way else scores  # bug
            loss = F.cross_entropy(scores, x[:, :3].argmax(1), reduction="sum" if "sum" in way else "mean")
            scaler.scale(loss / parts).backward()
        scaler.step(optimizer)
        scaler.update()
        open("log.txt", "a").write("trained")
"""


def one(way=""):
    return f"WAY={way} {PYTHON} main.py"


def two_ranks(way=""):
    return f"WAY={way} {PYTHON} -m torch.distributed.run --standalone --nproc-per-node 2 main.py"


def compare(folder, *arguments):
    done = forked.cli("compare", "--json", "report.json", *arguments, cwd=folder)
    found = json.loads((folder / "report.json").read_text())["comparison"]
    assert done.returncode == {True: 0, False: 1, None: 2}[found["same"]], done.stderr
    return found


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    support.write(folder, TRAINING)
    # A new interpreter records the baseline, so the forks that are compared with it are held to one.
    done = support.cli("compare", "--updates", "4", "--save", "base.json", one(), cwd=folder)
    assert (done.returncode, "saved 4 updates to base.json" in done.stderr) == (0, True), done.stderr
    return folder


FAITHFUL = [one("parts,scaler"), one("compiled"), two_ranks(), two_ranks("fsdp2"), two_ranks("fsdp1")]


@pytest.mark.parametrize("side", FAITHFUL, ids=lambda side: side.split()[0])
def test_a_faithful_rewrite_is_the_same_as_its_baseline(project, side):
    found = compare(project, "base.json", side)
    assert (found["same"], found["updates"], found["update"], found["origin"]) == (True, 4, None, None)
    assert [row["name"] for row in found["rows"]] == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert (found["only_in_first"], found["only_in_second"]) == ([], [])
    assert not (project / "log.txt").exists()


def test_a_bug_is_found_beside_compiled_code(project):
    found = compare(project, "base.json", one("compiled,bug"), "--html", "report.html")
    assert (found["same"], found["update"], found["what"], found["ratio"]) == (False, 1, "loss", None)
    assert found["parameters"] == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert found["origin"]["line"] == support.line_of(project / "main.py", "# bug")
    assert (project / "report.html").read_text().count('class="far"') >= 4
    again = forked.cli("report", "report.json", cwd=project)
    assert "different: the loss and the gradients differ in update 1" in again.stderr


def test_a_summed_loss_is_half_as_large_on_two_ranks(project):
    found = compare(project, "--updates", "2", one("sum"), two_ranks("sum"))
    assert found["ratio"] == pytest.approx(0.5)
    assert "half as large, and the second has 2 ranks" in found["hints"][0]


def test_dropout_is_no_verdict_until_it_is_switched_off(project):
    found = compare(project, "--updates", "1", one("dropout"), one("dropout,shifted"))
    assert (found["same"], found["message"]) == (None, "the runs draw other dropout masks in update 1")
    assert "--no-dropout" in found["hints"][0]
    assert compare(project, "--no-dropout", "--updates", "2", one("dropout"), one("dropout,shifted"))["same"]


def test_a_gather_that_drops_the_graph(tmp_path):
    program = """
        import sys
        import torch.distributed as dist
        from torch.distributed.nn import functional as collective

        def work(rank):
            dist.init_process_group("gloo", init_method="file:///tmp/gathering", rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(4, 3))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            codes = model(torch.randn(2, 5, 4)[rank])
            parts = [torch.empty_like(codes) for _ in range(2)]
            if sys.argv[1:]:
                dist.all_gather(parts, codes)  # drops
            else:
                parts = collective.all_gather(codes)
            (codes @ torch.cat(parts).T).logsumexp(1).mean().backward()
            optimizer.step()
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    path = support.write(tmp_path, program.replace("/tmp/gathering", str(tmp_path / "store")))
    found = compare(tmp_path, "main.py", "main.py drops")
    assert (found["same"], found["what"]) == (False, "gradients")
    assert found["origin"]["line"] == support.line_of(path, "# drops")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("print('loading <b>'); raise ValueError('no such file')", "crashed with ValueError: no such file, before its"),
        ("print('loading <b>'); import time; time.sleep(600)", "made no update for 3 seconds"),
        ("import torch; print('loading <b>'); torch.ones(1, requires_grad=True).backward()", "ended without updating"),
    ],
    ids=["crashes", "hangs", "never updates"],
)
def test_a_side_that_fails_has_no_verdict_and_shows_its_output(project, source, reason):
    is_hanging = "sleep" in source
    support.write(project, source, "bad.py", prelude="" if is_hanging else "import torch\n")
    found = compare(project, "base.json", "bad.py", "--html", "report.html", "--timeout", "3" if is_hanging else "300")
    assert (found["same"], found["what"]) == (None, "failure")
    assert found["message"].startswith(f"the second {reason}")
    assert "loading <b>" in found["output"]
    assert "loading &lt;b&gt;" in (project / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_against_a_revision(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True).stdout

    program = """
        from library import activation
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), float(open("rate.txt").read()))
        activation(model(torch.load("data.pt"))).sum().backward()
        optimizer.step()
    """
    support.write(tmp_path, program)
    (package := tmp_path / "src" / "library").mkdir(parents=True)
    (package / "__init__.py").write_text("from library.old import activation\n")
    (package / "old.py").write_text("def activation(x):\n    return x.tanh()\n")
    (tmp_path / "rate.txt").write_text("0.1")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    git("rm", "-q", "src/library/old.py")
    (package / "__init__.py").write_text("\ndef activation(x):\n    return x.sin()\n")
    support.torch.save(support.torch.randn(3, 4), tmp_path / "data.pt")
    before = git("status", "--porcelain")
    found = compare(tmp_path, "--against", "HEAD", f"PYTHONPATH={tmp_path / 'src'} {PYTHON} {tmp_path / 'main.py'}")
    assert [(line["side"], line["source"]) for line in found["lines"]] == [
        ("second", "return x.sin()"),
        ("first", "return x.tanh()"),
    ]
    assert found["lines"][1]["site"]["file"] == str(package / "old.py")
    (tmp_path / "report.json").unlink()
    assert git("status", "--porcelain") == before
    done = forked.cli("compare", "--against", "nowhere", "main.py", cwd=tmp_path)
    assert (done.returncode, "git knows no revision 'nowhere'" in done.stderr) == (2, True)


def test_a_stored_baseline_still_opens_and_agrees(project):
    found = compare(project, str(support.TESTS / "reports" / "baseline-1.json"), "base.json")
    assert (found["same"], found["updates"]) == (True, 2)


def changed(**entries):
    return lambda text: json.dumps(json.loads(text) | entries)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[: len(text) // 2], "is not complete JSON"),
        (lambda text: text[:-300] + text[-300:-100].swapcase() + text[-100:], "is damaged"),
        (lambda text: text[:-304] + text[-4:], "is damaged"),
        (changed(recording=None), "is damaged"),
        (changed(version=2), "has version 2, and this gradsan reads up to 1"),
        (changed(format="other"), "is not a gradsan baseline"),
        (lambda text: "[1]", "is not a gradsan baseline"),
        (lambda text: (support.TESTS / "reports" / "schema-1.json").read_text(), "is a report, not a baseline"),
    ],
)
def test_a_damaged_or_foreign_baseline_is_refused(project, tmp_path, change, complaint):
    (tmp_path / "bad.json").write_text(change((project / "base.json").read_text()))
    with pytest.raises(UsageError, match=complaint):
        baselines.load(str(tmp_path / "bad.json"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_may_be_saved_again_by_an_editor(project, tmp_path, encoding):
    laid_out = json.dumps(json.loads((project / "base.json").read_text()), indent="\t", sort_keys=True)
    (tmp_path / "BASE.JSON").write_text(laid_out, encoding, newline="\r\n")
    assert baselines.load(str(tmp_path / "BASE.JSON")).recording == baselines.load(str(project / "base.json")).recording


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["python", "main.py", "python", "main.py"], "expected two sides, not 4. Put each command in quotes"),
        (["main.py", "nothing main.py"], "command not found: nothing"),
        (["main.py", "python 'main.py"], "no closing quotation"),
        (["main.py", "missing.json"], "cannot read missing.json"),
        (["--save", "base", "main.py"], "call it base.json"),
        (["--save", "settings.json", "main.py --config=settings.json"], "which is a program or an input"),
        (["--json", "base.json", "base.json", "main.py"], "which is a program or an input"),
        (["--no-dropout", "base.json", "main.py"], "save it again with --no-dropout"),
        (["--against", "HEAD", "base.json"], "need a command, not a baseline"),
    ],
)
def test_bad_arguments_get_one_line(project, arguments, complaint):
    done = forked.cli("compare", *arguments, cwd=project)
    assert (done.returncode, complaint in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr


def test_absolute_paths_lead_into_the_other_revision(tmp_path):
    root, copy = tmp_path / "repo", tmp_path / "copy"
    copy.mkdir()
    (copy / "venv").symlink_to(root / "venv")
    command = f"{root}/venv/python --config={root}/a.json {root} {root}2/b /other{root}/c"
    moved = f"{root}/venv/python --config={copy}/a.json {copy} {root}2/b /other{root}/c"
    assert revisions._moved(command, root, copy) == moved


def test_command_lines():
    line = command_lines.parse(f"env A=1 B='x; y' {PYTHON} -c 'a; b'")
    assert (line.words, line.variables) == ([PYTHON, "-c", "a; b"], {"A": "1", "B": "x; y"})
    assert command_lines.parse("cd old && python train.py").words == ["/bin/sh", "-c", "cd old && python train.py"]


def test_names_stay_text_on_the_page(project):
    compare(project, "base.json", "base.json")
    report = storage.load_report(str(project / "report.json"))
    for row, name in zip(report.comparison.rows, support.AWKWARD, strict=False):
        row.name = name
    html = page.report_page(report)
    assert ("</script>" in html, "&lt;/script&gt;&lt;b&gt;x" in html) == (False, True)
