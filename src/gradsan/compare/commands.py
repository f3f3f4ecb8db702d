"""Records a command line in a sandbox."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradsan.compare.command_lines import CommandLine
from gradsan.compare.ranks import Assembly
from gradsan.compare.sides import IsEnough, NoRecording
from gradsan.launch.config import Config
from gradsan.model.codec import decode, encode
from gradsan.model.errors import UsageError
from gradsan.model.recording import Message, Orders, Recording
from gradsan.model.words import count, listing
from gradsan.trials import starting
from gradsan.trials.sandbox import sandbox
from gradsan.trials.sandbox.containment import Containment, Folder, Outcome, Program

_POLL_SECONDS = 0.05
_OUTPUT_LINES = 15


class _Inbox:
    """What the processes of one trial have written."""

    def __init__(self, folder: Folder, line: CommandLine, orders: Orders) -> None:
        self.assembly = Assembly(without_dropout=orders.without_dropout)
        self.errors: list[str] = []
        self.faults: list[str] = []
        self._shared = Path(folder.shared)
        self._moved = line.moved
        self._offsets: dict[Path, int] = {}

    @property
    def has_processes(self) -> bool:
        return bool(self._offsets)

    def poll(self) -> None:
        for path in sorted(self._shared.glob("*.recording")):
            offset = self._offsets.get(path, 0)
            with path.open("rb") as file:
                file.seek(offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = offset + len(whole_lines) + len(newline)
            for text in whole_lines.splitlines():
                record = json.loads(text, object_hook=self._in_working_tree)
                self._take(decode(Message, record), path)

    def _in_working_tree(self, record: dict[str, object]) -> dict[str, object]:
        """Points a site back at the working tree, since the copy of a revision is temporary."""
        file = record.get("file")
        for original, copy in self._moved.items():
            if isinstance(file, str) and file.startswith(copy + os.sep):
                record["file"] = original + file[len(copy) :]
        return record

    def _take(self, message: Message, process: Path) -> None:
        if message.error:
            self.errors.append(message.error)
        if message.fault:
            self.faults.append(message.fault)
        self.assembly.take(message, process)


@dataclass
class TrialSettings:
    """What all runs of one comparison share."""

    containment: Containment
    most_seconds: float
    on_update: Callable[[int, int], None]
    """Called with the number of updates so far, and the number that is wanted."""
    on_refusal: Callable[[str], None]


@dataclass
class Command:
    line: CommandLine
    trials: TrialSettings

    @property
    def label(self) -> str:
        return self.line.label

    def record(self, orders: Orders, is_enough: IsEnough) -> Recording:
        try:
            return self._record(orders, is_enough)
        except NoRecording as failure:
            complaints = " ".join([failure.reason, *failure.output])
            weaker = starting.without_overlay(self.trials.containment, complaints)
            if weaker is None:
                raise
        self.trials.containment = weaker
        return self._record(orders, is_enough)

    def _record(self, orders: Orders, is_enough: IsEnough) -> Recording:
        with sandbox.opened(self.trials.containment) as box:
            inbox = _Inbox(box.folder, self.line, orders)
            box.start(self._program(box.folder, orders))
            is_complete = self._wait(box, inbox, orders, is_enough)
            outcome = box.stop()
            if outcome.error:
                raise UsageError(outcome.error)
            if not is_complete:
                inbox.poll()
                self._require_good_end(box.folder, inbox, outcome, orders)
        recording = inbox.assembly.recording
        del recording.updates[orders.updates :]
        return recording

    def _program(self, folder: Folder, orders: Orders) -> Program:
        program = starting.program_for(
            self.line.words,
            folder,
            self.trials.containment,
            Config(eager=orders.is_eager),
            watcher="gradsan.compare.recording.process",
            orders=encode(orders),
            moved=self.line.moved,
        )
        own_path = program.environment["PYTHONPATH"].partition(os.pathsep)[0]
        program.environment |= {"PYTHONUNBUFFERED": "1", **self.line.variables}
        if "PYTHONPATH" in self.line.variables:
            program.environment["PYTHONPATH"] = os.pathsep.join(
                [own_path, self.line.variables["PYTHONPATH"]]
            )
        program.folder = self.line.folder
        program.keeps_stdout = True
        return program

    def _wait(
        self, box: sandbox.Sandbox, inbox: _Inbox, orders: Orders, is_enough: IsEnough
    ) -> bool:
        """Whether the run got as far as is needed. If not, it has ended, failed or stalled."""
        recording = inbox.assembly.recording
        updates = 0
        deadline = time.monotonic() + self.trials.most_seconds
        while not box.has_ended and not inbox.faults and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            inbox.poll()
            if len(recording.updates) == updates:
                continue
            updates = len(recording.updates)
            deadline = time.monotonic() + self.trials.most_seconds
            self.trials.on_update(updates, orders.updates)
            if inbox.faults:
                return False
            if updates >= orders.updates or is_enough(recording):
                return True
        return False

    def _require_good_end(
        self, folder: Folder, inbox: _Inbox, outcome: Outcome, orders: Orders
    ) -> None:
        reason = self._failure(inbox, outcome, orders)
        if reason is None:
            return
        servers = [address for address in outcome.refused_addresses if not address.endswith(":53")]
        for address in dict.fromkeys([*starting.failed_lookups(folder), *servers]):
            self.trials.on_refusal(address)
        raise NoRecording(reason, _last_output(folder))

    def _failure(self, inbox: _Inbox, outcome: Outcome, orders: Orders) -> str | None:
        updates = len(inbox.assembly.recording.updates)
        after = f"after {count(updates, 'update')}" if updates else "before its first update"
        if inbox.faults:
            return f"could not be recorded, for a fault of gradsan's own ({inbox.faults[0]})"
        if updates >= orders.updates:
            return None
        if outcome.status is None:
            seconds = self.trials.most_seconds
            return f"made no update for {seconds:g} seconds, {after} (--timeout waits longer)"
        if outcome.status:
            if inbox.errors:
                return f"crashed with {inbox.errors[0]}, {after}"
            return f"ended with status {outcome.status}, {after}"
        if not inbox.has_processes:
            return (
                "never imported torch with gradsan's start-up hook; "
                "python -E, -I, -S or a new PYTHONPATH skip it"
            )
        if inbox.assembly.silent_ranks:
            ranks = listing(map(str, inbox.assembly.silent_ranks), 8)
            return f"has ranks that made no update on this machine: {ranks}"
        if not updates:
            return "ended without updating a weight"
        return None


def _last_output(folder: Folder) -> list[str]:
    lines = []
    for line in starting.last_lines(folder):
        visible = line.rstrip().rpartition("\r")[2]  # a progress bar rewrites its line
        if visible.strip():
            lines.append(visible)
    return lines[-_OUTPUT_LINES:]
