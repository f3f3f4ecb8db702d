"""`%load_ext gradsan`: watches the cells that follow."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from IPython.display import display

from gradsan.model import site
from gradsan.model.finding import Finding
from gradsan.report import terminal, text
from gradsan.session import current
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session


def _show(finding: Finding) -> None:
    from gradsan.report import page  # it takes a while, and most notebooks have no finding

    display({"text/plain": str(finding), "text/html": page.finding_fragment(finding)}, raw=True)


class _Notebook(FindingLog):
    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if event == "notice":
            terminal.show([text.notice_line(str(fields["text"]))])
        elif isinstance(finding, Finding) and not fields["provisional"] and not finding.raises:
            _show(finding)


class _Extension:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.session = Session(_Notebook(), modules=True)
        self.session.recorder.log.cell = 0
        self.cell_numbers: dict[str, int] = {}
        self.undo = ExitStack()
        if not hasattr(shell.compile, "format_code_name"):
            shell.compile.cache = self._note_cell(shell.compile.cache)
            self.undo.callback(delattr, shell.compile, "cache")
        self.handlers = {"pre_run_cell": self.before_cell, "post_run_cell": self.after_cell}

    def cell_name(self, file: str) -> str | None:
        if hasattr(self.shell.compile, "format_code_name"):
            found = self.shell.compile.format_code_name(file)
            return str(found[1]) if found else None
        number = self.cell_numbers.get(file)  # IPython 7 does not keep them
        return None if number is None else f"In[{number}]"

    def _note_cell(self, compile_cell: Callable[..., str]) -> Callable[..., str]:
        def cache(code: str, number: int = 0, *arguments: Any, **options: Any) -> str:
            name = compile_cell(code, number, *arguments, **options)
            self.cell_numbers[name] = number
            return name

        return cache

    def before_cell(self, info: object) -> None:
        recorder = self.session.recorder
        recorder.settle()
        recorder.log.cell = (recorder.log.cell or 0) + 1
        recorder.log.steps.start_next()
        recorder.tracer.begin_anew()

    def after_cell(self, result: Any) -> None:
        """An error is explained after its traceback, each time. A cell ends as a run does."""
        session = self.session
        failed = result is not None and not result.success
        if failed and result.error_in_exec is not None:
            session.explain_crash(result.error_in_exec)
        while session.log.raised:
            finding = session.log.raised.pop()
            finding.severity = "error" if failed else "warning"
            _show(finding)
        if not failed:
            session.end_cell()
            for finding in list(session.log.provisional.values()):
                session.log.add(finding)


_loaded: dict[int, _Extension] = {}


def load(shell: Any) -> None:
    unload(shell)
    extension = _loaded[id(shell)] = _Extension(shell)
    site.namers.append(extension.cell_name)
    for event, handler in extension.handlers.items():
        shell.events.register(event, handler)
    current.push(extension.session)


def unload(shell: Any) -> None:
    extension = _loaded.pop(id(shell), None)
    if extension:
        current.pop(extension.session, "cut short")  # nothing is concluded from being switched off
        extension.undo.close()
        site.namers.remove(extension.cell_name)
        for event, handler in extension.handlers.items():
            shell.events.unregister(event, handler)
