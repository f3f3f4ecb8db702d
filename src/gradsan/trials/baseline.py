"""All that a patched run must pass: it ends as it should, and trains what the original does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradsan.model.run import Comparison, EditedFiles, Run
from gradsan.model.trial import FIRST_STEPS
from gradsan.model.words import count
from gradsan.trials import touched
from gradsan.trials.comparison import allows, compare, unsteady_state
from gradsan.trials.runner import Runner
from gradsan.trials.state import Scope

_RUN_IF_ALL_IS_RETAINED = ("shared-graph", "modified-in-place")
"""With every graph retained and every save copied, these give the gradients that were meant."""
_BAD_WRITES = ("modified-in-place", "forbidden-operation")
_WOULD_HAVE_SENT = "what its losses would have sent"
_SAME_TWICE = "whether it gives the same numbers twice"


@dataclass
class Baseline:
    """The program before an edit. It is run again only when a comparison needs that, and once."""

    runner: Runner
    edited: EditedFiles
    run: Run
    say: Callable[[str], None]
    _again: dict[tuple[bool, str], Run] = field(default_factory=dict)

    def check(self, after: Run, changes: str, edited: EditedFiles) -> Comparison:
        """`after` is the run of `edited`."""
        rejection = self._ends_too_soon(after, changes)
        if rejection:
            return Comparison(rejection=rejection)
        retains_everything = self._is_compared_by_retaining(changes)
        before = self.run
        if retains_everything:
            before = self._rerun(_WOULD_HAVE_SENT, retains_everything=True)
        scope = self._scope(edited)
        result = compare(before, after, changes, scope)
        if result.rests_on_values:
            again = self._rerun(_SAME_TWICE, retains_everything=retains_everything)
            if compare(before, again, "nothing", None).rejection:
                return _without_values(before, after, changes)
            steady = replace(scope, unsteady=unsteady_state(before, again))
            result = compare(before, after, changes, steady)
        if result.rejection:
            return result
        if retains_everything:
            result.lines.insert(0, f"the original fails, so it is compared with {_WOULD_HAVE_SENT}")
        if not result.lines:
            result.lines = ["no gradients could be compared"]
        return result

    def _is_compared_by_retaining(self, changes: str) -> bool:
        raised = {finding.kind for finding in self.run.report.findings if finding.raises}
        if raised.isdisjoint(_RUN_IF_ALL_IS_RETAINED) or self.run.step > FIRST_STEPS:
            return False
        return self.run.step <= 1 or changes == "nothing"

    def _scope(self, edited: EditedFiles) -> Scope:
        kinds = {finding.kind for finding in self.run.report.findings}
        return Scope(
            touched.identifiers(self.edited, edited),
            spares_writes=not kinds.isdisjoint(_BAD_WRITES),
            # After this fix the program reads a gradient where it used to read None.
            spares_variables="non-leaf-grad" in kinds,
        )

    def _rerun(self, purpose: str, *, retains_everything: bool) -> Run:
        key = (retains_everything, purpose)
        if key not in self._again:
            self.say(f"  running the original again, to see {purpose}")
            self._again[key] = self._run_retaining() if retains_everything else self._run_as_it_is()
        return self._again[key]

    def _run_as_it_is(self) -> Run:
        past = max(self.run.step, 1) if self.run.ended else 1  # so that it gets to the end again
        return self.runner.run(self.edited, past, self.run.step, retains_everything=False)

    def _run_retaining(self) -> Run:
        if self.run.step > 1:
            return self.runner.run(self.edited, 1, FIRST_STEPS, retains_everything=True)
        return _first_step(self.runner.run(self.edited, 1, 2, retains_everything=True))

    def _ends_too_soon(self, after: Run, changes: str) -> str | None:
        before = self.run
        if not after.ended:
            return None
        updates = count(after.updates, "update")
        if after.updates < before.updates:
            return f"the program ended after {updates}, not {before.updates}"
        has_raised = any(finding.raises for finding in before.report.findings)
        # An edit can add up a loop's losses, which merges the step that failed with the one before.
        least_steps = before.step - 1 if has_raised else before.step
        if not before.updates and after.step < least_steps:
            return (
                f"the program ended in step {after.step},"
                f" and the original got to step {before.step}"
            )
        ran_to_its_end = before.ended and not has_raised
        if ran_to_its_end and after.updates != before.updates and not allows(changes, "updates"):
            return f"the program made {updates}, not {before.updates}"
        return None


def _without_values(before: Run, after: Run, changes: str) -> Comparison:
    result = compare(before, after, changes, None, values=False)
    result.lines = [
        "values were not compared, since two runs of the original differ; no gradient is lost"
    ]
    return result


def _first_step(run: Run) -> Run:
    """Its gradients, and the state that it leaves to step 2."""
    progress = []
    for process in run.progress:
        measures = [measure for measure in process.measures if measure.step <= 1]
        snapshots = [snapshot for snapshot in process.snapshots if snapshot.step <= 2]
        step = min(process.step, 2)
        progress.append(replace(process, step=step, measures=measures, snapshots=snapshots))
    return replace(run, progress=progress)
