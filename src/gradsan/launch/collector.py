"""Reads what the watched processes write, and keeps the report up to date."""

import functools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import gradsan
from gradsan import model
from gradsan.model.codec import decode
from gradsan.model.finding import Crash, Finding, Patch, Report, Weights
from gradsan.model.merging import busiest, merge_findings

if TYPE_CHECKING:  # a run without findings needs none of these, and starts sooner without them
    from gradsan.model.trial import Progress
    from gradsan.source.files import SourceFile


class Collector:
    def __init__(
        self, folder: str, command: list[str], edited: Mapping[str, bytes] | None = None
    ) -> None:
        """`edited` has the contents that a trial runs in place of files, by real path."""
        self.folder = folder
        self.command = command
        self.edited = edited or {}
        self.trial: dict[str, Progress] = {}
        """What each process has told of the trial of a fix."""
        self._offsets: dict[str, int] = {}
        self._findings: dict[tuple[str, str], Finding] = {}
        self._provisional: set[tuple[str, str]] = set()
        self._silenced: set[str] = set()
        self._notices: dict[str, None] = {}
        self._progress: dict[str, tuple[int, int]] = {}
        self._crashes: list[tuple[float, Crash]] = []
        self._memory: dict[str, model.memory.Memory] = {}
        self._gradients: dict[str, model.gradients.Gradients] = {}
        self._weights: dict[str, Weights] = {}
        self._rank_logs: dict[tuple[str, int], model.ranks.RankLog] = {}
        self._stopped: dict[str, int] = {}
        self._compiled = False
        self._least_steps: Counter[str] = Counter()
        """For each kind, the most steps that any process has needed for it."""
        self._sources: dict[str, SourceFile | None] = {}
        self._versions = {"gradsan": gradsan.__version__}

    def poll(self) -> bool:
        """Whether any finding has changed."""
        changed = False
        for process, message in self._new_messages():
            self._take(process, message)
            if message["event"] not in ("progress", "trial", "checksums"):
                changed = True
        return changed

    def _new_messages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each process appends lines of JSON to a file of its own, whose name stands for it."""
        if not os.path.isdir(self.folder):
            return
        for name in sorted(os.listdir(self.folder)):
            if not name.endswith(".jsonl"):
                continue
            offset = self._offsets.get(name, 0)
            with open(os.path.join(self.folder, name), "rb") as file:
                file.seek(offset)
                whole_lines = file.read().rpartition(b"\n")[0]
            self._offsets[name] = offset + len(whole_lines)
            for line in filter(None, whole_lines.split(b"\n")):
                try:
                    message = json.loads(line)
                except ValueError:  # it was cut short by a kill or a full disk
                    continue
                yield name, message

    def _take(self, process: str, message: dict[str, Any]) -> None:
        if message["event"] == "unwatched":
            self._notices[f"{message['text']}; the program goes on unwatched"] = None
            return
        self._progress.setdefault(process, (0, 0))
        key = (process, message.get("cause", ""))
        match message["event"]:
            case "started":
                self._versions.update(torch=message["torch"], python=message["python"])
                self._least_steps |= Counter(message["least"])
            case "crash":
                self._crashes.append((message["time"], decode(Crash, message["crash"])))
            case "stopped":
                self._stopped[process] = message["after"]
            case "progress":
                self._take_progress(process, message)
            case "finding":
                self._take_finding(process, message)
            case "retract":
                self._findings.pop(key, None)
                self._silenced.discard(message["cause"])
            case "survived" if key in self._findings:
                self._findings[key].severity = "warning"
            case "raised" if key in self._findings:
                self._findings[key].severity = "error"
            case "silenced":
                self._silenced.add(message["cause"])
            case "notice":
                self._notices[message["text"]] = None
            case "memory":
                self._memory[process] = decode(model.memory.Memory, message["memory"])
            case "gradients":
                self._gradients[process] = decode(model.gradients.Gradients, message["gradients"])
            case "checksums":
                log = decode(model.ranks.RankLog, message["log"])
                known_log = self._rank_logs.setdefault((process, log.optimizer), log)
                if known_log is not log:
                    known_log.extend(log)
            case "trial":
                self._take_trial(process, message)

    def _take_progress(self, process: str, message: dict[str, Any]) -> None:
        # `--steps` stops a program as the next step's backward call begins, so that one never ran.
        never_ran = 1 if process in self._stopped else 0
        self._progress[process] = message["calls"] - never_ran, message["step"] - never_ran
        self._least_steps |= Counter(message["least"])
        if message["compiled"]:
            self._compiled = True
        if message["weights"]:
            self._weights[process] = decode(Weights, message["weights"])

    def _take_finding(self, process: str, message: dict[str, Any]) -> None:
        from gradsan.model.intent import Proposal

        finding = decode(Finding, message["finding"])
        for fix, encoded in zip(finding.fixes, message["finding"]["fixes"], strict=True):
            fix.patches = []
            for patch in encoded["patches"]:
                fix.patches.append(decode(Proposal if "intents" in patch else Patch, patch))
        key = (process, finding.cause)
        self._findings[key] = finding
        if message["provisional"]:
            self._provisional.add(key)
        else:
            self._provisional.discard(key)

    def _take_trial(self, process: str, message: dict[str, Any]) -> None:
        """Each message has only the measurements that are new."""
        from gradsan.model.trial import Progress

        known = self.trial.get(process, Progress())
        latest = decode(Progress, message["progress"])
        latest.names = known.names | latest.names
        latest.measures = known.measures + latest.measures
        latest.snapshots = known.snapshots + latest.snapshots
        self.trial[process] = latest

    def _read(self, path: str) -> "SourceFile | None":
        from gradsan.source import files

        edited = self.edited.get(os.path.realpath(path))
        source = files.SourceFile(path, files.decode(edited)[0]) if edited else files.read(path)
        known = self._sources.get(path)
        if source and known and source.text == known.text:
            return known  # it has been parsed already
        self._sources[path] = source
        return source

    def _merged(self, findings: Iterable[Finding]) -> list[Finding]:
        """With the edits of their fixes written out."""
        merged = merge_findings(findings)
        read = functools.cache(self._read)
        for finding in merged:
            from gradsan.fix.rewrite import patches

            try:
                patches.realise(finding, read)
            except Exception as error:  # the finding is worth more than its edit
                notice = f"could not write an edit after a fault of its own ({error!r:.200})"
                self._notices[notice] = None
                for fix in finding.fixes:
                    fix.patches = []
        return merged

    def certain(self) -> list[Finding]:
        return self._merged(
            finding for key, finding in self._findings.items() if key not in self._provisional
        )

    def suspected(self) -> list[Finding]:
        return merge_findings(
            finding for key, finding in self._findings.items() if key in self._provisional
        )

    def _first_crash(self) -> Crash | None:
        """That one is the cause. Other ranks and their launcher only follow it."""
        if not self._crashes:
            return None
        return min(self._crashes, key=lambda timed: timed[0])[1]

    def report(self, exit_status: int | None) -> Report:
        findings = list(self._findings.values())
        for finding in findings:
            if finding.raises and exit_status == 0:
                finding.severity = "warning"  # the program caught it
        logs = list(self._rank_logs.values())
        if logs:
            from gradsan.kinds import diverged_replicas

            findings += diverged_replicas.compared(logs, findings)
        ranks_here = len({log.rank for log in logs})
        has_all_ranks = all(log.ranks <= ranks_here for log in logs)
        steps = max((step for _, step in self._progress.values()), default=0)
        return Report(
            self._merged(findings),
            command=self.command,
            exit_status=exit_status,
            processes=len(self._progress),
            backward_calls=sum(calls for calls, _ in self._progress.values()),
            steps=steps,
            silenced=len(self._silenced),
            notices=list(self._notices),
            versions=self._versions,
            crash=None if exit_status == 0 else self._first_crash(),
            too_short_for=[kind for kind, least in self._least_steps.items() if steps < least],
            memory=max(self._memory.values(), key=lambda memory: memory.saved_bytes, default=None),
            gradients=max(
                self._gradients.values(), key=lambda table: len(table.samples), default=None
            ),
            weights=busiest(self._weights.values()),
            compiled=self._compiled,
            rank_logs=[] if has_all_ranks else logs,
            stopped_after=max(self._stopped.values(), default=None),
        )
