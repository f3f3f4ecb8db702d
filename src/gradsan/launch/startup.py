"""Waits in a watched process for `import torch`. A process that never imports it pays next to nothing."""

import importlib
import os
import sys

from gradsan.imports import after_import
from gradsan.versions import goes_on_unwatched, too_old

SETTINGS = "GRADSAN_SETTINGS"


def _tell_launcher(settings: str, problem: str) -> bool:
    """It says so once, however many processes there are."""
    import json

    try:
        with open(
            os.path.join(json.loads(settings)["spool"], f"{os.getpid()}.jsonl"),
            "a",
            encoding="ascii",
        ) as file:
            print(json.dumps({"event": "unwatched", "text": problem}), file=file)
    except OSError:
        return False
    return True


def _watch(settings: str, version: str) -> None:
    import gc
    import json

    was_collecting = gc.isenabled()
    gc.disable()  # these imports would set off a full collection, through all that torch has just made
    try:
        if (problem := too_old(version)) is None:
            given = json.loads(settings)
            importlib.import_module(given.get("watcher", "gradsan.session.process")).start(given)
    except Exception as error:
        problem = f"cannot watch this process ({type(error).__name__}: {error})"
    if was_collecting:
        gc.enable()
    if problem and not (too_old(version) and _tell_launcher(settings, problem)):
        print(goes_on_unwatched(problem), file=sys.stderr)


def install() -> None:
    settings = os.environ[SETTINGS]
    if '"startup":' in settings:  # most runs have none, and start sooner without json
        import json

        given = json.loads(settings)
        importlib.import_module(given["startup"]).prepare(given)
    after_import("torch", lambda torch: _watch(settings, str(getattr(torch, "__version__", ""))))
