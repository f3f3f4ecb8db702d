"""What only shows with two ranks: weights that drift apart, and gradients that do not get across."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
import torch

import forked
import support
from gradsan.kinds import registry

RANKS = """
import contextlib, sys, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
def net(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    torch.manual_seed(1 + dist.get_rank())
    return model
def steps(model, number=20):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(number):
        optimizer.zero_grad()
        yield step, optimizer
def backward(model):
    model(torch.randn(8, 4)).pow(2).mean().backward()
def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2
def work(rank):
    dist.init_process_group("gloo", init_method="file://{store}", rank=rank, world_size=2)
{}
    dist.barrier()
if sys.argv[1:]:
    work(int(sys.argv[1]))
else:
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def write(folder, body):
    return support.write(folder, RANKS.format(textwrap.indent(textwrap.dedent(body), "    "), store=folder / "store"))


def findings(folder, body):
    write(folder, body)
    done, report = forked.run("main.py", cwd=folder)
    assert (done.returncode, report["notices"], report["rank_logs"]) == (0, [], []), done.stderr
    return report["findings"]


DIVERGING = """
    for step, optimizer in steps(model := DDP(net())):
        backward(model)
        if rank == 0:
            nn.utils.clip_grad_value_(model.module[2].parameters(), 0.01)
        optimizer.step()  # a clip on one rank
    for step, optimizer in steps(model := DDP(net())):
        with model.no_sync():
            backward(model)
        optimizer.step()  # no_sync
    for step, optimizer in steps(model := DDP(net())):
        optimizer.param_groups[0]["lr"] *= 0.9 if rank == 0 and step >= 3 else 1
        backward(model)
        optimizer.step()  # a schedule on one rank
    for step, optimizer in steps(model := net()):
        backward(model)
        average(weight.grad for weight in [*model[0].parameters(), *model[2].parameters()])
        optimizer.step()  # a gradient left out
    for step, optimizer in steps(model := net(), 1030):
        backward(model)
        average(weight.grad for weight in list(model.parameters())[step >= 530 :])
        optimizer.step()  # starting late
"""


def test_each_way_of_drifting_apart_is_found_with_its_weight_and_update(tmp_path):
    found = {finding["events"][0]["source"].partition("# ")[2]: finding for finding in findings(tmp_path, DIVERGING)}
    assert {(one["kind"], *one["ranks"]) for one in found.values()} == {("diverged-replicas", 0, 1)}
    assert {name: (one["names"][0], *one["figures"].values()) for name, one in found.items()} == {
        "a clip on one rank": ("2.weight", 0, 1),
        "no_sync": ("0.weight", 0, 1),
        "a schedule on one rank": ("0.weight", 3, 4),
        "a gradient left out": ("model[1].weight", 0, 1),
        "starting late": ("model[0].weight", 466, 616),
    }


def test_ranks_that_agree_or_were_never_meant_to_are_left_alone(tmp_path):
    body = """
        for step, optimizer in steps(model := DDP(net())):
            backward(model)
            optimizer.step()
        for step, optimizer in steps(model := net()):  # an ensemble from one seed
            backward(model)
            optimizer.step()
        model = nn.Sequential(*net()[:2], nn.Sequential(*net(rank + 5)))  # an expert on each rank
        for step, optimizer in steps(model):
            backward(model)
            average(weight.grad for weight in model[:2].parameters())
            optimizer.step()
        for step, optimizer in steps(model := DDP(net()), 60):  # local SGD, on a flat copy
            with model.no_sync():
                backward(model)
            optimizer.step()
            if step % 25 == 24:
                average([flat := nn.utils.parameters_to_vector(model.parameters()).detach()])
                nn.utils.vector_to_parameters(flat, model.parameters())
    """
    assert findings(tmp_path, body) == []


def test_ranks_with_uneven_inputs_are_left_alone(tmp_path):
    body = """
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(6):
            with model.join():
                for step in range(3 + rank):
                    optimizer.zero_grad()
                    backward(model)
                    optimizer.step()
    """
    assert findings(tmp_path, body) == []


def test_the_reports_of_two_machines_are_compared(tmp_path):
    write(tmp_path, DIVERGING.partition("    for step, optimizer in steps(model := DDP(net())):\n        with")[0])
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "gradsan", "run", "--json"]
    machines = [subprocess.Popen([*command, f"{rank}.json", "main.py", rank], cwd=tmp_path) for rank in "01"]
    assert [machine.wait() for machine in machines] == [0, 0]
    assert json.loads((tmp_path / "0.json").read_text())["findings"] == []
    assert "warning[diverged-replicas]" in forked.cli("report", "0.json", "1.json", cwd=tmp_path).stderr


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs two kinds of kernel"
)
def test_machines_that_round_differently_are_not_compared(tmp_path):
    body = """
        for step, optimizer in steps(model := DDP(nn.Sequential(net(), nn.Linear(1, 500)))):
            backward(model)
            optimizer.step()
        torch.save(nn.utils.parameters_to_vector(model.parameters()), f"{rank}.pt")
    """
    write(tmp_path, body)
    machines = []
    for rank, kernels in (("0", "default"), ("1", "avx2")):
        variables = ["env", "GLOO_SOCKET_IFNAME=lo", f"ATEN_CPU_CAPABILITY={kernels}"]
        command = [*variables, sys.executable, "-m", "gradsan", "run", "--json", f"{rank}.json", "main.py", rank]
        machines.append(subprocess.Popen(command, cwd=tmp_path))
    assert [machine.wait() for machine in machines] == [0, 0]
    assert not torch.equal(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))
    merged = forked.cli("report", "0.json", "1.json", cwd=tmp_path)
    assert merged.returncode == 0
    assert "warning[" not in merged.stderr


@pytest.mark.parametrize(("number", "kinds"), [(0, ["diverged-replicas"]), (1, []), (2, [])])
def test_the_manuals_programs_do_what_it_says(number, kinds, tmp_path):
    program = re.findall(r":\n\n((?:    .*\n)+)", registry.manual("diverged-replicas"))[number]
    assert [finding["kind"] for finding in findings(tmp_path, program)] == kinds


def test_a_conversion_after_wrapping_is_the_one_finding(tmp_path):
    body = """
        for step, optimizer in steps(model := DDP(net().double().float())):
            backward(model.float())
            optimizer.step()
        for step, optimizer in steps(model := DDP(net())):
            backward(model)
            optimizer.step()
            if step == 9:
                model.double().float()  # here
    """
    (finding,) = findings(tmp_path, body)
    assert finding["kind"] == "unreduced-parameter"
    assert finding["origin"]["line"] == support.line_of(tmp_path / "main.py", "# here")


def test_a_gathered_operand_is_reported_and_gathered_negatives_are_not(tmp_path):
    body = """
        def gather(local):
            parts = [torch.empty_like(local) for _ in range(2)]
            dist.all_gather(parts, local)
            return parts
        def whole(queries, keys):
            parts = [torch.empty_like(keys) for _ in range(2)]
            dist.all_gather(parts, keys)  # here
            return (queries @ torch.cat(parts).T).logsumexp(1).mean() + keys.pow(2).mean()
        def own_part_put_back(queries, keys):
            parts = gather(keys)
            parts[rank] = keys
            return (queries @ torch.cat(parts).T).logsumexp(1).mean()
        def negatives(queries, keys):
            return (queries @ torch.cat(gather(keys)).T).logsumexp(1).mean() - (queries * keys).mean()
        def both_ways(queries, keys):
            return (queries @ torch.cat(gather(keys)).T).exp().mean() + (keys @ torch.cat(gather(queries)).T).mean()
        for loss in (own_part_put_back, negatives, both_ways, whole):
            for step, optimizer in steps(towers := DDP(nn.Linear(4, 8)), 6):
                both = towers(torch.randn(8, 4))
                loss(both[:, :4].tanh(), both[:, 4:].tanh()).backward()
                optimizer.step()
    """
    (finding,) = findings(tmp_path, body)
    assert (finding["kind"], finding["origin"]["line"]) == ("cut-term", support.line_of(tmp_path / "main.py", "# here"))
