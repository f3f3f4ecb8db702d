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

_FORGIVABLE = ("shared-graph", "modified-in-place")
_BAD_WRITES = ("modified-in-place", "forbidden-operation")
_WOULD_HAVE_SENT, _SAME_TWICE = (
    "what its losses would have sent",
    "whether it gives the same numbers twice",
)


@dataclass
class Baseline:
    """The program before an edit. The further runs that a comparison needs are made once, when first needed."""

    runner: Runner
    edited: EditedFiles
    run: Run
    say: Callable[[str], None]
    _again: dict[tuple[bool, str], Run] = field(default_factory=dict)

    def check(self, after: Run, changes: str, edited: EditedFiles) -> Comparison:
        """`after` is the run of `edited`."""
        if objection := self._shorter(after, changes):
            return Comparison(objection=objection)
        raised = [finding.kind for finding in self.run.report.findings if finding.raises]
        retains_everything = self.run.step <= FIRST_STEPS and any(
            kind in _FORGIVABLE for kind in raised
        )
        retains_everything &= self.run.step <= 1 or changes == "nothing"
        before = (
            self._rerun(_WOULD_HAVE_SENT, retains_everything=True)
            if retains_everything
            else self.run
        )
        scope = self._scope(edited)
        result = compare(before, after, changes, scope)
        if result.rests_on_values:
            again = self._rerun(_SAME_TWICE, retains_everything=retains_everything)
            if compare(before, again, "nothing", None).objection:
                result = compare(before, after, changes, None, values=False)
                result.lines = [
                    "values were not compared, since two runs of the original differ; no gradient is lost"
                ]
                return result
            result = compare(
                before, after, changes, replace(scope, unsteady=unsteady_state(before, again))
            )
        if result.objection:
            return result
        if retains_everything:
            result.lines.insert(
                0, "the original fails, so it is compared with what its losses would have sent"
            )
        result.lines = result.lines or ["no gradients could be compared"]
        return result

    def _scope(self, edited: EditedFiles) -> Scope:
        kinds = {finding.kind for finding in self.run.report.findings}
        return Scope(
            touched.identifiers(self.edited, edited),
            spares_writes=not kinds.isdisjoint(_BAD_WRITES),
            spares_variables="non-leaf-grad"
            in kinds,  # the program then reads a gradient where it read None
        )

    def _rerun(self, purpose: str, *, retains_everything: bool) -> Run:
        if (retains_everything, purpose) not in self._again:
            self.say(f"  running the original again, to see {purpose}")
            past, last = 1, self.run.step
            if retains_everything:
                last = FIRST_STEPS if self.run.step > 1 else 2
            elif self.run.ended:
                past = max(self.run.step, 1)  # so that it gets to the end again
            run = self.runner.run(self.edited, past, last, retains_everything=retains_everything)
            self._again[retains_everything, purpose] = (
                _first_step(run) if retains_everything and self.run.step <= 1 else run
            )
        return self._again[retains_everything, purpose]

    def _shorter(self, after: Run, changes: str) -> str | None:
        before = self.run
        if not after.ended:
            return None
        if before.updates and after.updates < before.updates:
            return f"the program ended after {count(after.updates, 'update')}, not {before.updates}"
        has_raised = any(finding.raises for finding in before.report.findings)
        # Where the original failed, its last step may be another's first: an edit can add up a loop's losses.
        if not before.updates and after.step < before.step - has_raised:
            return f"the program ended in step {after.step}, and the original got to step {before.step}"
        if (
            before.ended
            and not has_raised
            and after.updates != before.updates
            and not allows(changes, "updates")
        ):
            return f"the program made {count(after.updates, 'update')}, not {before.updates}"
        return None


def _first_step(run: Run) -> Run:
    """Its gradients, and the state that it leaves to step 2."""
    progress = []
    for one in run.progress:
        measures = [measure for measure in one.measures if measure.step <= 1]
        snapshots = [snapshot for snapshot in one.snapshots if snapshot.step <= 2]
        progress.append(replace(one, step=min(one.step, 2), measures=measures, snapshots=snapshots))
    return replace(run, progress=progress)
