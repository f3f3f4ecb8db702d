"""What the probes pass over, and how little they do in a long or large run."""

import textwrap

import pytest
import spies

import devices
import support
from gradsan._torch import randomness
from gradsan.model.probed import Clip, Converted
from gradsan.observe.probes import clipping, modes, states, unseen_writes
from gradsan.observe.recorder import Recorder

SETUP = """
import io
def network(middle):
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 1))
def train(model, steps=4, before_backward=lambda: None, after_step=lambda: None):
    if not hasattr(model, "optimizer"):
        model.optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.randn(steps, 8, 4, dtype=model[0].weight.dtype):
        model.optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        before_backward()
        loss.backward()
        model.optimizer.step()
        after_step()
@torch.no_grad()
def score(model):
    return model(torch.randn(8, 4)).mean().item()
class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, x):
        return self.function(x)
model = network(nn.Tanh())
"""


@pytest.fixture
def run(watched):
    def run_program(source, **options):
        outcome = watched(SETUP + textwrap.dedent(source), **options)
        assert outcome.error is None or outcome.findings, outcome.error
        return outcome

    return run_program


OFFLOADING = """
    gain = nn.Parameter(torch.rand(4))
    values = gain.data
    def restore(gradient):
        gain.data = values
    for x in torch.randn(3, 4, requires_grad=True):
        loss = (x * gain).sum()
        loss.register_hook(restore)
        gain.data = {}
        loss.backward()
        values.sub_(0.1 * gain.grad)
        gain.grad = None
"""
CHECKPOINT = """
    noisy = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x, context.state = x.detach(), torch.get_rng_state()
            return noisy(x){}
        @staticmethod
        def backward(context, gradient):
            x = context.x.requires_grad_()
            with torch.enable_grad(), torch.random.fork_rng([], enabled={restores}):
                if {restores}:
                    torch.set_rng_state(context.state)
                noisy(x).backward(gradient)
            return x.grad
    model = network(Applying(Again.apply))
    model[1].noisy = noisy
"""
CORRECT = {
    "weight decay that adds each weight to itself": """
        def decay():
            for weight in model.parameters():
                weight.data.add_(weight.data, alpha=-0.01)
        train(model, after_step=decay)
    """,
    "an average whose source is given by keyword": """
        average = torch.zeros(4, 4)
        train(model, after_step=lambda: average.lerp_(end=model[0].weight.data, weight=0.1))
    """,
    "a sparse matrix that is overwritten with a blend": """
        dense = torch.eye(4)
        sparse = dense.to_sparse_csr()
        train(model, after_step=lambda: sparse.copy_((0.5 * dense + 0.5 * dense).to_sparse_csr()))
    """,
    "a clip under a scaler that hardly scales": """
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", init_scale=1.0)
        for x in torch.randn(12, 8, 4):
            optimizer.zero_grad()
            scaler.scale(model(x).pow(2).mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    """,
    "dropout that is asked for in unpacked arguments": """
        settings = 0.3, True
        train(model := network(Applying(lambda x: F.dropout(x, *settings))))
        score(model.eval())
    """,
    "dropout that a helper asks of the op itself": """
        train(model := network(Applying(lambda x: torch.dropout(x, 0.3, True))))
        score(model.eval())
    """,
    "a part that is switched back to training, to sample with the dropout that it makes": """
        train(model := network(Applying(lambda x: nn.Dropout(0.3)(x))))
        model.eval()
        model[1].train()
        score(model)
    """,
    "dropout in a part that is held in eval mode while its model trains": """
        train(model := network(Applying(lambda x: F.dropout(x, 0.3))))
        torch.save(model.eval().state_dict(), io.BytesIO())
        model.train()
        model[1].train(False)
        train(model)
    """,
    "batch norm that is frozen after a validation": """
        model = network(nn.BatchNorm1d(4))
        for epoch in range(3):
            train(model, 8)
            score(model.eval())
            model.train()
            model[1].train(False)
    """,
    "a straight-through Function that replays its dropout": CHECKPOINT.format(".round()", restores=True)
    + "    train(model.append(nn.Dropout(0.1)), 8)",
    "convolutions in half precision with their channels last": """
        layer = nn.Conv2d(3, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        train(nn.Sequential(model[0].bfloat16(), Applying(lambda x: x.repeat(1, 3).view(8, 3, 2, 2)), layer))
    """,
    "an empty part of a flat weight in half precision": """
        model.bfloat16()
        empty = nn.Parameter(torch.ones(4, dtype=torch.bfloat16)[:0])
        empty.grad = torch.ones(4, dtype=torch.bfloat16)[:0]
        optimizer = torch.optim.SGD([empty, *model.parameters()], lr=0.1)
        model(torch.ones(4, dtype=torch.bfloat16)).backward()
        optimizer.step()
    """,
    "a weight in half precision that begins to move late in a long run": """
        level = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([level], lr=1e-4)
        for step in range(2100):
            optimizer.param_groups[0]["lr"] = 1e-4 if step < 1500 else 0.1
            optimizer.zero_grad()
            level.sum().backward()
            optimizer.step()
    """,
    "a state whose keys are renamed": """
        model._register_state_dict_hook(lambda _, state, *rest: {f"net.{key}": state[key] for key in state})
        torch.save(model.state_dict(), io.BytesIO())
    """,
    "a state that is taken inside a transform": """
        train(model)
        torch.func.grad(lambda x: model(x).sum() + model.state_dict()["0.bias"].sum())(torch.ones(4))
        train(model)
        torch.save(model.state_dict(), io.BytesIO())
    """,
    "a state that is taken before the weights move to other memory": """
        start = model.state_dict()
        train(model.double())
        model.load_state_dict(start)
    """,
    "an activation that is rounded through .data": """
        def quantize(x):
            x = x.tanh()
            x.data.round_()
            return x
        train(network(Applying(quantize)))
    """,
    "statistics of batch norm that are put back through .data": """
        model = network(nn.BatchNorm1d(4))
        train(model, before_backward=lambda: model[1].running_mean.data.zero_())
    """,
    "a weight that a placeholder stands for until backward": OFFLOADING.format("torch.zeros(1)"),
    "a weight that is kept in half precision until backward": OFFLOADING.format("values.half()"),
    "a weight that is shrunk before another thread runs the forward pass": """
        from concurrent.futures import ThreadPoolExecutor
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.randn(4, 8, 4):
            optimizer.zero_grad()
            penalty = sum(weight.pow(2).sum() for weight in model[0].parameters())
            model[2].weight.data.mul_(0.9)
            with ThreadPoolExecutor(1) as thread:
                output = thread.submit(model, x).result()
            (output.pow(2).mean() + penalty).backward()
            optimizer.step()
    """,
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_is_left_alone(name, run):
    assert run(CORRECT[name]).kinds == []


FAULTY = {
    "a write through .data after many labels went to NumPy": (
        "modified-in-place",
        """
        def meddle():
            labels = [label.numpy() for label in torch.arange(300)]
            model[2].weight.data.mul_(0.5)  # here
        train(model, 1, meddle)
        """,
    ),
    "a write that PyTorch sees, after a read through .data": (
        "modified-in-place",
        """
        @torch.no_grad()
        def meddle():
            model[2].weight.data.norm()
            model[2].weight.mul_(0.5)  # here
        train(model, 1, meddle)
        """,
    ),
    "dropout in eval mode, after many other lines have validated": (
        "wrong-mode",
        "train(model)\n"
        + "score(model.eval()), score(model.eval())\n" * 15
        + "score(network(Applying(lambda x: F.dropout(x, 0.3))).eval())  # here",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_at_its_line(name, run, line):
    kind, source = FAULTY[name]
    (finding,) = run(source).findings
    assert (finding.kind, finding.origin.line) == (kind, line("# here"))


def test_a_library_may_swap_the_memory_of_weights(run, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    library = """
        def offload(weight, loss):
            values = weight.data
            loss.register_hook(lambda gradient: setattr(weight, "data", values))
            weight.data = torch.empty_like(values).fill_(torch.nan)
    """
    support.write(tmp_path / "site-packages", library, "offloading.py")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    source = """
        from offloading import offload
        loss = (model[0](torch.ones(4)) * model[2].weight).sum()
        offload(model[2].weight, loss)
        loss.backward()
    """
    assert run(source).kinds == []


def test_hundreds_of_frozen_weights_do_not_crowd_out_a_gpus_answers(run):
    source = """
        model[1].spare = nn.ParameterList(torch.ones(1) for _ in range(300))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
        for weight in model[1].spare.requires_grad_(False):
            weight.grad = torch.zeros(1)
        for x in torch.randn(14, 4):
            optimizer.zero_grad(set_to_none=False)
            model(x).backward()
            optimizer.step()
    """
    with devices.late_answers():
        assert run(source).kinds == ["frozen-but-updated"]


def test_a_gpu_gets_time_to_answer_though_every_step_is_walked(run):
    source = """
        level = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        for step in range(40):
            spare = nn.Parameter(torch.ones(1))
            optimizer = optimizer if step else torch.optim.SGD([level, *model.parameters()], lr=1e-4)
            optimizer.zero_grad()
            (level.sum() + model(torch.ones(4))).backward()
            optimizer.step()
    """
    with devices.late_answers():
        assert run(source, trace=True).kinds == ["lost-update"]


def test_a_large_weight_in_half_precision_is_not_copied(run):
    source = """
        import gc
        train(nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 1)).bfloat16(), 1, after_step=lambda: print(
            sum(one.numel() == 20_000 for one in gc.get_objects() if type(one) is torch.Tensor)
        ))
    """
    assert int(run(source).printed) <= 1  # its gradient


GATHERING = """
    class Marked(torch.Tensor):
        pass
    def gather(local):
        parts = [torch.empty(local.shape)]
        torch.distributed.all_gather(parts, local)
        return parts[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.randn(8, 8, 4):
        optimizer.zero_grad()
        both = model[0](x)
        queries, keys = both[:, :2].tanh(), both[:, 2:].tanh()
        ((queries @ {}.T).logsumexp(1).mean() + keys.pow(2).mean() + model[2](x).mean()).backward()
        optimizer.step()
"""
GATHERED = {
    "keys that need their gradient": ("gather(keys)", ["cut-term"]),
    "keys that are meant to be constants": ("torch.no_grad()(gather)(keys)", []),
    "data": ("gather(x[:, :2].clone())", []),
    "keys of a subclass": ("gather(keys.as_subclass(Marked))", ["cut-term"]),
}


@pytest.mark.parametrize("name", GATHERED)
def test_what_a_gather_cuts(name, run, one_rank):
    operand, kinds = GATHERED[name]
    assert run(GATHERING.format(operand)).kinds == kinds


def test_a_conversion_is_seen_once_however_many_models_ddp_has_wrapped(run, one_rank):
    with spies.emitted(Converted) as conversions:
        run(
            "wrapped = [nn.parallel.DistributedDataParallel(network(nn.Tanh())) for _ in range(3)]\nwrapped[2].double()"
        )
    assert len(conversions) == 1


def test_pytorchs_checkpoints_do_not_use_up_the_looks_at_the_programs_own(run):
    source = """
    from torch.utils.checkpoint import checkpoint
    def deep(x):
        for _ in range(70):
            x = checkpoint(torch.tanh, x, use_reentrant=True)
        return x
    train(network(Applying(deep)))
    train(model, 8)
    """
    assert run(CHECKPOINT.format("", restores=False) + source).kinds == ["checkpoint-mismatch"]


BOUNDED = {
    "a long evaluation, of which only the start is watched": (
        (modes.ModeProbe, "_op_begins", 2500),
        "train(model)\nmodel.eval()\nfor batch in range(700): score(model)",
    ),
    "a line that validates after each step": (
        (modes.ModeProbe, "_op_begins", 100),
        "train(model, 50, after_step=lambda: (score(model.eval()), model.train()))",
    ),
    "clips, of which only those in walked steps are read": (
        (clipping.ClipProbe, "_end", 20),
        "train(model, 100, lambda: None, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e9))",
    ),
    "a checkpoint of the program's own that keeps proving right": (
        (randomness, "generator_states", 500),
        CHECKPOINT.format("", restores=True) + "    train(model)\n    for _ in range(1000): score(model)",
    ),
    "a state that is loaded at once, in every step": (
        (Recorder, "settle", 50),
        "other = network(nn.Tanh())\ntrain(model, 100, after_step=lambda: other.load_state_dict(model.state_dict()))",
    ),
    "a long list that is saved while a state is kept": (
        (states, "_values_in", 20_000),
        "kept = model.state_dict()\ntrain(model)\ntorch.save([0] * 100_000, io.BytesIO())",
    ),
    "a data set that goes to NumPy row by row": (
        (unseen_writes, "Fingerprint", 500),
        "rows = [row.numpy() for row in torch.randn(1000, 4)]",
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_the_work_is_bounded(name, run):
    (owner, function, most), source = BOUNDED[name]
    with spies.counted(owner, function) as calls:
        assert run(source).kinds == []
    assert 0 < len(calls) < most


def test_what_verify_runs_is_not_taken_for_the_programs(run):
    source = """
        bias = torch.ones(1)
        bias.grad = torch.ones(1)
        class Clipping(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.clone()
            @staticmethod
            def backward(context, gradient):
                nn.utils.clip_grad_value_(bias, 1.0)
                return gradient
        train(model := network(Applying(Clipping.apply)), 1)
    """
    with spies.emitted(Clip) as plain:
        run(source)
    with spies.emitted(Clip) as verified:
        run(source, verify=True)
    assert len(verified) == len(plain)


def test_a_probe_that_fails_is_stopped_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(states, "_first_trained", lambda model: 1 / 0)
    source = "train(model, after_step=model.state_dict)\ntrain(model, 1, lambda: model[2].weight.data.mul_(0.5))"
    with spies.counted(states, "_first_trained") as failures, support.gradsan.watch(trace=True) as watch:
        assert support.execute(support.write(tmp_path, SETUP + source))[0] is None
    assert len(failures) == 1
    assert watch.notices[0].startswith("stopped watching saved states")
    assert [finding.kind for finding in watch.findings] == ["modified-in-place"]
