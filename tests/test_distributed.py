"""Several processes, on gloo over the loopback interface."""

import socket
import sys

import pytest
import torch

import forked
import support

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

TRAIN = """
    import os, sys, tempfile
    import torch.distributed as dist

    class Net(nn.Linear):
        state = 0
        def forward(self, x):
            out = (super().forward(x) + self.state).tanh()
            self.state = out if str(dist.get_rank()) in os.environ["FAULTY"] else out.detach()
            return out * 2

    def train(rank=None, store=None):
        dist.init_process_group("gloo", **({"init_method": store, "rank": rank, "world_size": 2} if store else {}))
        model = Net(4, 4)
        if sys.argv[1] == "fsdp":
            from torch.distributed.fsdp import fully_shard
            model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        else:
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(70, 3, 4):
            optimizer.zero_grad()
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
        print("result", loss.item(), flush=True) if dist.get_rank() == 0 else None
        del model
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train()
        else:
            torch.multiprocessing.spawn(train, (f"file://{tempfile.mkdtemp(dir=os.getcwd())}/store",), nprocs=2)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*options):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *options]


def summary(report):
    return [(finding["kind"], finding["names"][0], finding["ranks"]) for finding in report["findings"]]


@pytest.mark.parametrize(("wrapper", "run"), [("ddp", support.run), ("fsdp", forked.run)], ids=["ddp", "fsdp"])
def test_a_fault_on_all_ranks_is_one_finding(wrapper, run, tmp_path):
    support.write(tmp_path, TRAIN)
    done, report = run("--", *torchrun("--monitor-interval", 3), "main.py", wrapper, cwd=tmp_path, env={"FAULTY": "01"})
    assert (summary(report), report["notices"]) == ([("carried-state", "self.state", [0, 1])], [])
    assert "On ranks 0 and 1." in done.stderr


def test_a_fault_on_one_spawned_rank_names_it(tmp_path):
    support.write(tmp_path, TRAIN)
    _, report = forked.run("main.py", "ddp", cwd=tmp_path, env={"FAULTY": "1"})
    assert summary(report) == [("carried-state", "self.state", [1])]


def test_sharded_training_is_quiet_and_unchanged(tmp_path):
    support.write(tmp_path, TRAIN)
    done, report = forked.run("--", *torchrun(), "main.py", "fsdp", cwd=tmp_path, env={"FAULTY": ""})
    assert (done.returncode, report["findings"], report["notices"], report["backward_calls"]) == (0, [], [], 140)
    plain = forked.python(*torchrun()[1:], "main.py", "fsdp", cwd=tmp_path, env={"FAULTY": ""})
    assert support.results(done.stdout) == support.results(plain.stdout) != []


def test_the_reports_of_two_machines_merge(tmp_path):
    for rank, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        support.write(tmp_path / name, support.CARRIED)
        forked.run("main.py", cwd=tmp_path / name, env={"RANK": str(rank)})
    done = forked.cli("report", "a/report.json", "b/report.json", cwd=tmp_path)
    assert done.stderr.count("error[carried-state]") == 1 and "On ranks 0 and 1." in done.stderr


LEAK = """
    from accelerate import Accelerator
    accelerator, model, history = Accelerator(cpu=True), nn.Linear(2, 1), []
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for x in torch.randn(70, 2, 2):
        loss = model(x).pow(2).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss)
"""


def test_accelerate_launch(tmp_path):
    pytest.importorskip("accelerate")
    support.write(tmp_path, LEAK)
    # Its launcher starts several processes only with its multi-GPU flag, which the CPU then stands in for.
    launch = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    _, report = forked.run("--", "accelerate", "launch", *launch, "main.py", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert summary(report) == [("graph-leak", "history", [0, 1])]


LIGHTNING = """
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.losses = nn.Linear(2, 1), []
        def training_step(self, x, index):
            loss = self.layer(x).pow(2).mean()
            self.losses.append(loss)
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(140, 2)))
"""


def test_lightnings_ddp(tmp_path):
    pytest.importorskip("lightning")
    support.write(tmp_path, LIGHTNING)
    assert summary(forked.run("main.py", cwd=tmp_path)[1]) == [("graph-leak", "self.losses", [0, 1])]


def test_keep_works_under_ddp(tmp_path):
    source = """
        import os, gradsan, torch.distributed as dist

        def train(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            found = []
            for backward in (torch.autograd.backward, gradsan.backward):
                torch.manual_seed(0)
                model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
                out = model(torch.full((1, 2), rank + 1.0)).tanh()
                backward(out.exp().sum(), **({"keep": [out]} if backward is gradsan.backward else {}))
                found.append(model.module.weight.grad)
            assert torch.equal(*found)
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(train, (f"file://{os.getcwd()}/store",), 2, start_method="fork")
    """
    done = forked.python(support.write(tmp_path, source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
