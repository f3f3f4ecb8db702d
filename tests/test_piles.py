"""When graphs that pile up are a leak, and how seldom they are looked at."""

from dataclasses import dataclass, field

import pytest
from asked import Asked

from events import Run, Seen, at, standing
from gradsan.kinds import Provisional
from gradsan.kinds.graph_leak import GraphLeak
from gradsan.kinds.graph_leak.deciding.awaited import AwaitedLines
from gradsan.kinds.graph_leak.deciding.spent import Plateau
from gradsan.model.events import Call, LongForward
from gradsan.model.graph import Graph
from gradsan.model.held import Fate, HeldGraphs
from gradsan.model.holder import Holder, Part

LARGE = 2**30


@dataclass
class Kept:
    """A list of tensors, whose nodes are `roots`. Without a name, no variable leads to them."""

    run: Run
    name: str = "kept"
    roots: list = field(default_factory=list)
    traits: dict = field(default_factory=dict)
    is_local_to_a_module: bool = False
    fate: Fate = field(default_factory=lambda: Fate(alive=lambda: True))
    snapshots: int = 0
    earlier_values: int = 0
    """Of a state: how many steps hang below its one tensor."""

    @property
    def holders(self):
        return [Holder(self.name, (Part("index", "0", "list", self.size),))] * self.size * bool(self.name)

    @property
    def size(self):
        return len(self.roots)

    def steps(self):
        return self.size + self.earlier_values

    rounds = steps

    def graphs(self, rounds, *, unused=False):
        self.snapshots += 1
        graph = Graph(list(self.run.graph.nodes), [root.index for root in self.roots])
        return HeldGraphs(graph, self.holders, rounds, **{"unused": unused, **self.traits})

    def is_on_context(self):
        return "on_context" in self.traits

    def follow(self):
        return self.fate

    def find_store(self):
        pass


@dataclass
class Heap(Seen):
    unnamed: list = field(default_factory=list)
    is_evaluating: bool = False

    def unnamed_holding_variables(self):
        return self.unnamed

    def in_eval_mode(self):
        return self.is_evaluating

    def search_gave_up(self):
        return False

    def oldest_step(self):
        graph = self.current.graph
        return min(
            (node.step or 0 for node in graph.below(graph.root_nodes) if not node.leaf), default=self.history.step
        )


class Program:
    """Keeps one node of each round in `kept`, and tells a detector of it."""

    def __init__(self, name="kept", **traits):
        self.run, self.detector, self.verdicts = Run(), GraphLeak(), []
        self.weight, self.kept = self.run.leaf(), Kept(self.run, name, traits=traits)
        self.heap = Heap(self.run.history, **{"holding" if name else "unnamed": [self.kept]})
        self.seen = Asked(self.heap)

    def keep(self, rounds=1):
        self.kept.roots += [self.run.op("Exp", 1, self.weight, saves=True) for _ in range(rounds)]
        return self.kept.roots[-1]

    def backward(self, loss, line=2, **options):
        self.heap.current = scene = self.run.begin(line, loss, **options)
        self.verdicts += self.detector.on_backward(scene.call, self.seen)
        self.verdicts += self.detector.after_backward(scene.call, self.seen)
        self.run.finish(scene)
        self.run.next_step()
        return scene.call

    def train(self, steps, **options):
        for _ in range(steps):
            self.heap.steps_alive += 1
            self.backward(self.keep(), **options)

    def collect(self, rounds):
        """A stretch of a forward pass, with no backward call."""
        self.keep(rounds)
        self.tick(len(self.run.graph.nodes))

    def tick(self, nodes):
        self.verdicts += self.detector.on_event(LongForward(nodes), self.seen)

    def end(self, ending="finished"):
        self.heap.ending = ending
        self.verdicts += self.detector.on_end(self.seen)
        return standing(self.verdicts, self.seen)


@pytest.mark.parametrize(("steps", "leaks"), [(12, 0), (30, 1)])
def test_the_losses_of_a_very_short_run_are_no_leak(steps, leaks):
    program = Program()
    program.train(steps)
    assert len(program.end()) == leaks


def test_a_sample_from_all_over_the_run_is_no_leak():
    program = Program()
    for gap in [1, 5, 2] * 8:
        program.train(1)
        program.run.history.step += gap - 1
    assert program.end() == []


def test_the_few_steps_that_any_loop_keeps_alive_cause_no_search():
    program = Program()
    program.heap.steps_alive = 3
    for _ in range(30):
        program.backward(program.run.op("Exp", 1, program.weight))
    program.end()
    assert program.seen.times["holding_variables"] == program.seen.times["unnamed_holding_variables"] == 0


def test_a_reported_leak_is_not_looked_at_again():
    program = Program()
    program.train(200)
    assert (len(program.end()), program.kept.snapshots) == (1, 1)


@pytest.mark.parametrize(
    ("traits", "steps", "leaks"),
    [
        pytest.param({"on_context": ["result"]}, 10, 1, id="outputs on a ctx are a fault between two collections"),
        pytest.param({"has_hook": True}, 10, 0, id="a few tensors with hooks are not"),
        pytest.param({"has_hook": True}, 60, 1, id="many are"),
        pytest.param({}, 100, 0, id="cycles may be waiting for the collector"),
        pytest.param({}, 400, 1, id="but not for ever"),
    ],
)
def test_graphs_that_no_variable_leads_to(traits, steps, leaks):
    program = Program(name="", **traits)
    program.train(steps)
    assert len(standing(program.verdicts, program.seen)) == leaks


def test_one_tensor_with_a_hook_is_not_blamed_for_the_steps_that_others_keep():
    program = Program(name="", has_hook=True)
    program.heap.steps_alive = 60
    program.train(1)
    assert program.verdicts == []


def test_tensors_with_hooks_that_wait_for_the_end_of_an_episode_are_no_leak():
    program = Program(name="", has_hook=True)
    for _ in range(2):
        for _ in range(30):
            program.keep()
            program.heap.steps_alive += 1
            program.backward(None)
        program.backward(program.run.op("Stack", 1, *program.kept.roots[-30:]), line=3)
    assert program.verdicts == []


def test_retained_losses_count_as_a_leak_at_once_since_they_have_been_used():
    program = Program()
    program.train(50, retains=True)
    assert [verdict.likely for verdict in program.verdicts] == [True]


def test_a_retained_state_is_a_certain_leak_since_it_has_been_used():
    program, state = Program(), None
    for step in range(50):
        state = program.run.op("Tanh", 1, program.weight, state, saves=True)
        program.kept.roots, program.kept.earlier_values = [state], step
        program.heap.steps_alive += 1
        program.backward(state, retains=True)
    (verdict,) = program.verdicts
    assert not isinstance(verdict, Provisional)


@pytest.mark.parametrize(("kept", "leaks"), [("inner losses", 0), ("inner gradients", 0), ("outputs", 1)])
def test_an_unrolled_inner_loop_keeps_its_graphs_for_the_outer_loss(kept, leaks):
    program = Program(unused=True)
    for _ in range(50):
        node = program.keep()
        program.heap.steps_alive += 1
        call = program.backward(node if kept == "inner losses" else None, accumulates=False, retains=True, creates=True)
        if kept == "inner gradients":
            call.sequences = range(node.sequence, node.sequence + 1)
    assert len(program.end()) == leaks


def test_a_long_leak_is_counted_in_few_calls():
    plateau, seen = Plateau(), Asked(Seen(Run().history, steps_alive=10_000))
    for index in range(1000):
        plateau.note(Call(index, index, at(1)), seen)
    assert seen.times["live_steps"] < 20


def test_outputs_that_have_stopped_growing_are_no_leak():
    program = Program()
    program.collect(50)
    program.tick(1000)
    assert program.end() == []


def test_the_time_steps_inside_one_call_of_a_module_are_no_leak():
    program = Program()
    program.kept.is_local_to_a_module = True
    program.collect(50)
    program.collect(50)
    assert program.end() == []


def test_a_small_pile_gets_few_snapshots_as_it_grows():
    program = Program()
    for _ in range(20):
        program.collect(25)
    assert (len(program.end()), program.kept.snapshots) == (1, 1)


def test_a_pile_of_very_many_small_nodes_is_suspected_before_memory_runs_out():
    program = Program()
    program.collect(25)
    program.run.graph.nodes += [program.weight] * 120_000
    program.collect(25)
    assert len(program.verdicts) == 1


def test_a_pile_that_began_tiny_is_looked_at_again():
    program = Program()
    program.collect(25)
    program.collect(25)
    program.kept.traits["all_bytes_per_round"] = LARGE
    program.keep()
    program.tick(10_000)
    assert len(program.verdicts) == 1


@pytest.mark.parametrize("is_evaluating", [False, True])
def test_a_large_pile_of_a_program_that_trains_is_suspected_only_in_eval_mode(is_evaluating):
    program = Program(all_bytes_per_round=LARGE)
    program.backward(None)
    program.heap.is_evaluating = is_evaluating
    program.collect(25)
    program.collect(25)
    assert len(program.end("cut short")) == is_evaluating


def test_a_large_pile_is_reported_once():
    program = Program(all_bytes_per_round=LARGE)
    program.heap.is_evaluating = True
    program.collect(25)
    program.collect(25)
    program.end()
    assert len(program.verdicts) == 1


def test_a_line_whose_pile_a_backward_call_has_used_is_not_suspected_again():
    program = Program()
    program.collect(25)
    program.collect(25)
    program.kept.fate.used = True
    program.backward(None)

    program.kept.fate, program.kept.traits["all_bytes_per_round"] = Fate(), LARGE
    program.heap.is_evaluating = True
    program.collect(25)
    program.collect(25)
    program.end()
    assert program.verdicts == []


def test_the_plot_of_a_long_leak_is_thinned_and_keeps_its_end():
    program = Program()
    program.collect(25)
    program.collect(975)
    (finding,) = program.end()
    assert len(finding.growth) < 100
    assert finding.growth[-1] == (1000, 1000)


@pytest.mark.parametrize(("size", "is_mentioned"), [(4, False), (40_000, True)])
def test_the_size_of_the_stored_tensors_is_mentioned_unless_they_are_tiny(size, is_mentioned):
    program = Program(own_bytes_per_round=size, all_bytes_per_round=size)
    program.train(50)
    (finding,) = program.end()
    assert any("detach() will not stop the growth" in note for note in finding.notes) == is_mentioned


class Episode:
    """Line 1 makes a node that waits for twenty steps, and line 2 makes the loss from it."""

    def __init__(self):
        self.run, self.awaited = Run(), AwaitedLines()
        self.weight = self.run.leaf()
        self.action = self.run.op("Exp", 1, self.weight)
        self.run.history.step += 20
        self.loss = self.run.op("Sum", 2, self.action)

    def lines_after(self, **options):
        scene = self.run.begin(3, self.loss, **options)
        self.awaited.learn_from(scene.call, Heap.of(scene, steps_alive=20))
        return {stack[0].line for stack in self.awaited.lines}


def test_only_the_lines_of_old_nodes_wait():
    assert Episode().lines_after() == {1}


def test_a_line_waits_though_the_weight_that_it_first_used_has_run_before():
    episode = Episode()
    episode.weight.stack = at(1)
    episode.run.backward(4, episode.weight)
    assert episode.lines_after() == {1}


def test_a_node_from_before_watching_began_has_no_age():
    episode = Episode()
    episode.action.step = None
    assert episode.lines_after() == set()


def test_the_passes_of_checkpoints_do_not_use_up_the_looks_at_the_call_around_them():
    episode = Episode()
    inner = episode.run.begin(3, None, nested=True)
    for _ in range(10):
        episode.awaited.learn_from(inner.call, Heap.of(inner, steps_alive=20))
    assert episode.lines_after() == {1}


def test_a_call_with_only_new_nodes_needs_no_snapshot():
    episode = Episode()
    scene = episode.run.begin(3, episode.run.op("Sum", 2, episode.weight))
    seen = Asked(Heap.of(scene, steps_alive=20))
    episode.awaited.learn_from(scene.call, seen)
    assert seen.times["scene"] == 0


LOOP = """
    layer, kept, first, second = nn.Linear(4, 1), [], 0, 0
    for step in range(100):
        loss = layer(torch.randn(4)).tanh().sum()
        loss.backward()
        {}
"""


def test_a_list_that_skips_a_few_steps_is_still_a_leak(watched):
    assert watched(LOOP.format("if step % 20 < 17: kept.append(loss)")).kinds == ["graph-leak"]


def test_each_of_two_running_totals_is_a_leak(watched):
    findings = watched(LOOP.format("first = first + loss\n        second = second + loss.abs()")).findings
    assert sorted(finding.names[0] for finding in findings) == ["first", "second"]
