"""Waits in a watched process for `import torch`. One that never imports it pays next to nothing."""

import importlib
import os
import sys

from gradsan.imports import after_import
from gradsan.versions import goes_on_unwatched, too_old

SETTINGS = "GRADSAN_SETTINGS"


def _tell_launcher(settings: str, problem: str) -> bool:
    """The launcher says it once, however many processes there are. False if it cannot be told."""
    import json

    path = os.path.join(json.loads(settings)["spool"], f"{os.getpid()}.jsonl")
    try:
        with open(path, "a", encoding="ascii") as file:
            print(json.dumps({"event": "unwatched", "text": problem}), file=file)
    except OSError:
        return False
    return True


def _watch(settings: str, version: str) -> None:
    import gc
    import json

    problem = too_old(version)
    if problem:
        if not _tell_launcher(settings, problem):
            print(goes_on_unwatched(problem), file=sys.stderr)
        return
    # These imports would set off a full collection, through all that torch has just made.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        given = json.loads(settings)
        importlib.import_module(given.get("watcher", "gradsan.session.process")).start(given)
    except Exception as error:
        problem = f"cannot watch this process ({type(error).__name__}: {error})"
        print(goes_on_unwatched(problem), file=sys.stderr)
    finally:
        if was_collecting:
            gc.enable()


def install() -> None:
    settings = os.environ[SETTINGS]
    if '"startup":' in settings:  # most runs have none, and start sooner without json
        import json

        given = json.loads(settings)
        importlib.import_module(given["startup"]).prepare(given)
    after_import("torch", lambda torch: _watch(settings, str(getattr(torch, "__version__", ""))))
