"""One run of the program in a sandbox, with edits in place of its files and limits on steps and time."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gradsan.launch.collector import Collector
from gradsan.launch.config import Config
from gradsan.model.errors import UsageError
from gradsan.model.finding import KINDS
from gradsan.model.run import EditedFiles, Run
from gradsan.model.trial import NEEDED_STEPS, Orders
from gradsan.trials import starting
from gradsan.trials.sandbox import sandbox
from gradsan.trials.sandbox.containment import Containment, Folder, Program

_POLL_SECONDS = 0.05
_OTHER_RANKS_SECONDS = 1.0
_HELPER = "gradsan.trials.measuring.progress"


@dataclass
class Runner:
    command: list[str]
    config: Config
    most_steps: int
    most_seconds: float
    containment: Containment
    on_step: Callable[[int], None]
    on_refusal: Callable[[str], None] = lambda address: None
    """Called once for each server that a trial is kept from."""
    _refused: set[str] = field(default_factory=set)

    def run(
        self,
        edited: EditedFiles,
        past: int | None = None,
        as_far_as: int = 0,
        *,
        retains_everything: bool = False,
    ) -> Run:
        orders = Orders(self.most_steps, past, as_far_as, retains_everything)
        run = self._run(edited, orders)
        if run.crashed and (
            weaker := starting.without_overlay(self.containment, f"{run.error} {run.last_line}")
        ):
            self.containment = weaker
            run = self._run(edited, orders)
        self._tell_refusals(run)
        if (
            run.failed_to_connect
            and run.refused_servers
            and past is not None
            and run.step > past + NEEDED_STEPS
        ):
            # As when it publishes its model. The sandbox stopped it, and not the edit.
            for progress in run.progress:
                progress.stopped = True
        return run

    def _tell_refusals(self, run: Run) -> None:
        for address in run.refused_servers:
            if address not in self._refused:
                self._refused.add(address)
                self.on_refusal(address)

    def _run(self, edited: EditedFiles, orders: Orders) -> Run:
        with sandbox.opened(self.containment) as box:
            for i, (path, data) in enumerate(edited.items()):
                stand_in = Path(box.folder.shared, f"{i}.patched")
                stand_in.write_bytes(data)
                orders.replacements[path] = str(stand_in)
            collector = Collector(box.folder.shared, self.command, edited)
            box.start(self._program(box.folder, orders))
            idle_seconds = self._wait(box, collector)
            outcome = box.stop()
            if outcome.error:
                raise UsageError(outcome.error)
            collector.poll()
            return Run(
                collector.report(outcome.status),
                list(collector.trial.values()),
                timed_out=idle_seconds is not None,
                last_line=starting.last_lines(box.folder)[-1][:200],
                certain={finding.cause for finding in collector.certain()},
                idle_seconds=idle_seconds or 0.0,
                refused_addresses=[
                    *starting.failed_lookups(box.folder),
                    *outcome.refused_addresses,
                ],
                refused_paths=outcome.refused_paths,
            )

    def _program(self, folder: Folder, orders: Orders) -> Program:
        config = (
            dataclasses.replace(self.config, ignore=frozenset(KINDS))
            if orders.retains_everything
            else self.config
        )
        trial = dataclasses.asdict(orders)
        return starting.program_for(
            self.command, folder, self.containment, config, trial=trial, helper=_HELPER
        )

    def _wait(self, box: sandbox.Sandbox, collector: Collector) -> float | None:
        """If the time runs out, gives how long the program had made no step."""
        started = stepped = time.monotonic()
        step = 0
        while not box.has_ended:
            time.sleep(_POLL_SECONDS)
            collector.poll()
            progress, now = collector.trial.values(), time.monotonic()
            if (latest := max((one.step for one in progress), default=0)) > step:
                step, stepped = latest, now
            self.on_step(step)
            if any(one.stopped for one in progress):
                time.sleep(_OTHER_RANKS_SECONDS * (len(progress) > 1))
                break
            if now > started + self.most_seconds:
                return now - stepped
        return None
