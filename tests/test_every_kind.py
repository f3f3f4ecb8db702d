"""Every kind has five faulty programs that it finds, and five correct ones that look like them and are left alone."""

import importlib
import pkgutil
import textwrap

import programs
import pytest

import forked
import known
import support
import updates
from gradsan.model.finding import KINDS

ENOUGH = 5
MODULES = {
    found.name.replace("_", "-"): importlib.import_module(f"programs.{found.name}")
    for found in pkgutil.iter_modules(programs.__path__)
}
ON_TWO_RANKS = "diverged-replicas"
LAUNCH = """
    import runpy
    def work(rank):
        store = torch.distributed.FileStore("store", 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        for file in {files}:
            runpy.run_path(file)
        torch.distributed.barrier()
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def with_setup(kind, source):
    return textwrap.dedent(MODULES[kind].SETUP) + textwrap.dedent(source)


def on_one_rank(table):
    return [(kind, name) for kind in MODULES if kind != ON_TWO_RANKS for name in getattr(MODULES[kind], table)]


@pytest.fixture
def run(watched, one_rank_if_needed):
    def run_program(kind, source):
        return watched(with_setup(kind, source), verify=kind == "wrong-backward")

    return run_program


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_has_enough_programs(kind):
    """A case counts on both sides, since its fixed.py looks like it. updates.CORRECT is not sorted by kind."""
    cases = [name for name in known.FAULTY if known.EXPECTED[name]["kind"] == kind]
    module = MODULES.get(kind)
    faulty = [*cases, *updates.FAULTY.get(kind, ()), *getattr(module, "FAULTY", ())]
    look_alikes = [*cases, *getattr(module, "LOOK_ALIKES", ())]
    assert len(faulty) >= ENOUGH
    assert len(look_alikes) >= ENOUGH


@pytest.mark.parametrize(("kind", "name"), on_one_rank("FAULTY"))
def test_a_fault_is_found_at_its_line(kind, name, run, line):
    outcome = run(kind, MODULES[kind].FAULTY[name])
    assert outcome.kinds[:1] == [kind], outcome.error
    assert outcome.findings[0].origin.line == line("# here")


@pytest.mark.parametrize(("kind", "name"), on_one_rank("LOOK_ALIKES"))
def test_a_look_alike_is_left_alone(kind, name, run):
    outcome = run(kind, MODULES[kind].LOOK_ALIKES[name])
    assert (outcome.error, outcome.kinds) == (None, [])


def findings_on_two_ranks(table, folder):
    """A launch is slow, so the programs of a table share one. Each is in a file of its name."""
    for name, source in table.items():
        support.write(folder, with_setup(ON_TWO_RANKS, source), f"{name}.py")
    support.write(folder, LAUNCH.format(files=[f"{name}.py" for name in table]))
    done, report = forked.run("main.py", cwd=folder)
    assert (done.returncode, report["notices"]) == (0, []), done.stderr
    return report["findings"]


def test_each_fault_on_two_ranks_is_found_at_its_line(tmp_path):
    table = MODULES[ON_TWO_RANKS].FAULTY
    findings = findings_on_two_ranks(table, tmp_path)
    found = {(one["kind"], tmp_path / one["origin"]["file"], one["origin"]["line"]) for one in findings}
    paths = [tmp_path / f"{name}.py" for name in table]
    assert found == {(ON_TWO_RANKS, path, support.line_of(path, "# here")) for path in paths}


def test_the_look_alikes_on_two_ranks_are_left_alone(tmp_path):
    assert findings_on_two_ranks(MODULES[ON_TWO_RANKS].LOOK_ALIKES, tmp_path) == []
