"""unreduced-parameter, on real gloo ranks. One rank is enough wherever DDP raises."""

import pytest

import forked
import support

MODEL = """
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(2, 2)
            self.side = nn.Linear(2, 2)  # made
        def forward(self, x, step):
            hidden = self.body(x)
            return {}  # forward
    def train(call="model", **options):
        model = DistributedDataParallel(Net(), **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, x in enumerate(torch.randn(6, 4, 2)):
            optimizer.zero_grad()
            out = model.module(x, step) if call == "module" else model(x, step)  # call
            out[0].sum().backward()
            for weight in model.parameters() if options.get("broadcast_buffers") is False else ():
                torch.distributed.all_reduce(weight.grad)
            optimizer.step()
            with torch.no_grad():
                model.module(x, step)
"""
CHECKPOINTED = "checkpoint(self.side, checkpoint(self.side, hidden, use_reentrant={0}), use_reentrant={0})"


@pytest.mark.parametrize(
    ("forward", "marker", "words"),
    [
        ("hidden", "# made", "does not use it"),
        ("hidden, self.side(hidden)", "# forward", "did not go into the loss"),
        ("hidden + self.side(x).detach()", "# forward", ".detach()"),
        ("self.side(hidden) if step < 2 else hidden", "# forward", "skipped it"),
        (CHECKPOINTED.format(True), "# forward", "two gradients"),
    ],
)
def test_the_parameter_the_rank_and_the_reason(forward, marker, words, one_rank, watched, line):
    finding = watched(MODEL.format(forward) + "    train()").findings[0]
    assert (finding.kind, finding.names[0][:5], finding.origin.line) == ("unreduced-parameter", "side.", line(marker))
    assert words in finding.message and "rank 0" in finding.message


RANKS = """
    def work(rank):
        store = torch.distributed.FileStore("store", 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        {}
        torch.distributed.barrier()
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_training_through_the_module_is_reported_on_both_ranks(tmp_path, line):
    support.write(tmp_path, MODEL.format("self.side(hidden)") + RANKS.format("train('module')"))
    (finding,) = forked.run("main.py", cwd=tmp_path)[1]["findings"]
    assert (finding["kind"], finding["origin"]["line"], finding["ranks"]) == (
        "unreduced-parameter",
        line("# call"),
        [0, 1],
    )


def test_a_branch_that_one_rank_skips_names_that_rank(tmp_path):
    forward = "hidden if step == 2 and torch.distributed.get_rank() else self.side(hidden)"
    support.write(tmp_path, MODEL.format(forward) + RANKS.format("train()"))
    (finding,) = forked.run("main.py", cwd=tmp_path)[1]["findings"]
    assert finding["ranks"] == [1] and "on rank 1 for the gradient of `side.weight`" in finding["message"]


def test_weights_that_are_averaged_by_hand_need_no_wrapper(tmp_path):
    source = """
        import torch.distributed as dist

        def train(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x in torch.randn(6, 2):
                optimizer.zero_grad()
                model.module(x + rank).backward()
                optimizer.step()
                for weight in model.parameters():
                    dist.all_reduce(weight.data)
                    weight.data /= 2
            dist.barrier()

        torch.multiprocessing.start_processes(train, (f"file://{__file__}.store",), 2, start_method="fork")
    """
    done, report = forked.run(support.write(tmp_path, source), cwd=tmp_path)
    assert (done.returncode, report["findings"], report["notices"]) == (0, [], [])


def test_correct_uses_of_ddp_are_quiet(tmp_path):
    calls = "train(find_unused_parameters=True), train(static_graph=True), train('module', broadcast_buffers=False)"
    support.write(tmp_path, MODEL.format(CHECKPOINTED.format(False)) + RANKS.format(calls))
    done, report = forked.run("main.py", cwd=tmp_path)
    assert (done.returncode, report["findings"], report["notices"]) == (0, [], [])
