"""A verdict and its advice rest on what ran."""

import pytest

import forked
import support


@pytest.mark.parametrize("name", ["layers", "perceptrons", "teacher", "frozen"])
def test_a_plain_list_of_layers_is_found_under_any_name(name, watched):
    source = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.{name}, self.head = [nn.Linear(2, 2) for _ in range(2)], nn.Linear(2, 1)
            def forward(self, x):
                for layer in self.{name}:
                    x = layer(x).tanh()
                return self.head(x)
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for x in torch.randn(30, 4, 2):
            optimizer.zero_grad()
            net(x).pow(2).mean().backward()
            optimizer.step()
    """
    (finding,) = watched(source).findings
    assert (finding.kind, finding.names[0]) == ("untrained-parameter", f"self.{name}")


@pytest.mark.parametrize("name", ["teacher", "expert"])
@pytest.mark.parametrize(
    ("loss", "kinds"),
    [("F.mse_loss(net(x), {}(x))", []), ("net({}(x)).pow(2).mean()", ["untrained-parameter"])],
    ids=["gives a target", "is a first layer"],
)
def test_a_network_outside_the_optimizer_is_judged_by_its_use(name, loss, kinds, watched):
    source = f"""
        net, {name} = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for x in torch.randn(30, 4, 2):
            optimizer.zero_grad()
            {loss.format(name)}.backward()
            optimizer.step()
    """
    assert watched(source).kinds == kinds


GAN = """
    maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
    if False:
        maker.load_state_dict(torch.load("maker.pt"))
    for_judge = torch.optim.Adam(judge.parameters())
    for_maker = torch.optim.Adam({trained}.parameters())
    for step in range(40):
        made = maker(torch.randn(8, 4))
        judge.zero_grad()
        (judge(made.detach()).mean() - judge(torch.randn(8, 4)).mean()).backward()
        for_judge.step()
        maker.zero_grad()
        (-judge({scored}).mean()).backward()  # second loss
        {stepped}.step()
"""


@pytest.mark.parametrize(
    ("mistake", "words", "marker"),
    [
        ({"scored": "made.detach()"}, "never gets a gradient", "second loss"),
        ({"trained": "judge"}, "two optimizers hold the same", "maker, judge ="),
    ],
    ids=str,
)
def test_a_generator_that_never_trains_gets_the_right_blame(mistake, words, marker, watched, line):
    (finding,) = watched(
        GAN.format(**{"trained": "maker", "scored": "made", "stepped": "for_maker"} | mistake)
    ).findings
    assert (finding.names[0], finding.origin.line, words in finding.message) == ("maker", line(marker), True)
    assert finding.events[-1].site.line == line("for_maker =")


@pytest.mark.parametrize(
    ("parts", "first", "second"),
    [("nn.ModuleList([a, b])", "[0]", "[1]"), ("nn.ModuleDict(dict(word=a, place=b))", "['word']", "['place']")],
)
def test_a_layer_of_a_container_whose_result_is_dropped(parts, first, second, watched, line):
    source = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                a, b = nn.Linear(2, 2), nn.Linear(2, 2)
                self.parts = {parts}
            def forward(self, x):
                words = self.parts{first}(x)
                places = self.parts{second}(x)
                return words
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for x in torch.randn(30, 4, 2):
            optimizer.zero_grad()
            net(x).pow(2).mean().backward()
            optimizer.step()
    """
    (finding,) = watched(source).findings
    assert (finding.names[0], finding.origin.line) == (f"self.parts{second}", line("places ="))


def test_a_dead_branch_is_not_the_cause_of_a_leak(watched, line):
    source = """
        layer, history = nn.Linear(2, 1), []
        for x in torch.randn(70, 2):
            loss = layer(x).sum()
            loss.backward()
            if len(x) > 2:
                history.append(loss)
            else:
                history.append(loss)  # runs
    """
    (finding,) = watched(source).findings
    assert (finding.origin.line, finding.evidence) == (line("# runs"), "observed")


def test_a_checkpoint_is_blamed_and_not_a_method_that_was_never_called(watched, line):
    source = """
        from torch.utils.checkpoint import checkpoint
        class Adapted(nn.Module):
            def __init__(self):
                super().__init__()
                self.base, self.adapter = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
            def merge(self):
                self.base.weight.data += self.adapter.weight.detach()
            def forward(self, x):
                return self.base(x) + self.adapter(x)
        hidden = checkpoint(Adapted(), torch.ones(2), use_reentrant=True)
        hidden.sum().backward()
    """
    (finding,) = watched(source).findings
    assert finding.origin.line == line("hidden =") and "use_reentrant=False" in finding.fixes[0].summary


def test_a_buffer_of_log_probabilities_is_cleared_and_not_detached(watched):
    source = """
        agent = nn.Linear(4, 2)
        agent.memory, optimizer = [], torch.optim.SGD(agent.parameters(), lr=0.01)
        for episode in range(3):
            for x in torch.randn(4, 4):
                agent.memory.append((agent(x).log_softmax(0)[0], 1.0))
            optimizer.zero_grad()
            torch.stack([-chance * reward for chance, reward in agent.memory]).sum().backward()
            optimizer.step()
    """
    (finding,) = watched(source).findings
    assert (finding.names[0], [fix.kind for fix in finding.fixes]) == ("agent.memory", ["reset"])


@pytest.mark.parametrize("other", ["type('Game', (), {'step': lambda self: None})()", "StepLR(optimizer, 5)"])
def test_only_an_optimizers_step_is_one(other, watched, line):
    source = f"""
        from torch.optim.lr_scheduler import StepLR
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        other = {other}
        net(torch.ones(2)).sum().backward()
        loss = net(torch.ones(2)).sum()
        other.step()
        optimizer.step()
        other.step()
        loss.backward()
    """
    (finding,) = watched(source).findings
    assert (finding.kind, finding.origin.line) == ("modified-in-place", line("optimizer.step()"))


def test_both_of_two_stale_values_are_reported(watched):
    source = """
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([a, b], lr=0.01)
        joined = torch.cat([a, a])
        cast = b.double()
        for x in torch.randn(8, 4):
            optimizer.zero_grad()
            ((joined * x).sum() + (cast * x[:2]).sum()).backward()
            optimizer.step()
    """
    found = watched(source).findings
    assert sorted((one.kind, one.names[0]) for one in found) == [("stale-graph", "cast"), ("stale-graph", "joined")]


LATE = """
    layer = nn.Linear(2, 2)
    for step in range(700):
        hidden = layer(torch.ones(2)).tanh()
        {}
        hidden.sum().backward()
"""


@pytest.mark.parametrize(
    "fault",
    ["if step == 650: hidden = hidden.detach()  # late", "if step == 650: hidden.detach().mul_(2)  # late"],
    ids=["cut", "write"],
)
def test_a_late_fault_says_what_was_not_traced_and_the_flag_finds_it(fault, watched, line):
    (sampled,) = watched(LATE.format(fault)).findings
    assert sampled.evidence != "observed" and "gradsan run --trace" in sampled.notes[-1]
    (traced,) = watched(LATE.format(fault), trace=True).findings
    assert (traced.origin.line, traced.evidence, traced.notes) == (line("# late"), "observed", [])


def test_the_trace_flag_reaches_the_program(tmp_path, line):
    support.write(tmp_path, LATE.format("if step == 650: hidden = hidden.detach()  # late"))
    (finding,) = forked.run("--trace", "main.py", cwd=tmp_path)[1]["findings"]
    assert (finding["origin"]["line"], finding["evidence"]) == (line("# late"), "observed")


def test_an_origin_that_was_not_observed_says_so(watched):
    source = "x = torch.ones(2)\ntorch.autograd.grad(nn.Linear(2, 1)(x).sum(), x)"
    (finding,) = watched(source).findings
    assert finding.evidence == "inferred" and "is inferred, not observed" in " ".join(str(finding).split())
