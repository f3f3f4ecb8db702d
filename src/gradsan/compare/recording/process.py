"""Records a process of a trial, for the launcher."""

import atexit
import json
import os
import sys
import traceback
from contextlib import ExitStack
from multiprocessing import util
from typing import Any

from gradsan.compare.recording.recorder import Recorder
from gradsan.model.codec import decode, encode
from gradsan.model.recording import Message, Orders
from gradsan.trials.inside.ending import wait_to_be_ended

_undo = ExitStack()


def start(settings: dict[str, Any]) -> None:
    def send(message: Message) -> None:
        path = os.path.join(settings["spool"], f"{os.getpid()}.recording")
        with open(path, "a", encoding="ascii") as file:
            print(json.dumps(encode(message)), file=file)

    def finish() -> None:
        # A worker of multiprocessing ends while its exception is still on its way.
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if isinstance(error, Exception):
            text = traceback.format_exception_only(error)[-1].strip()
            send(Message(error=text.partition("\n")[0]))
        else:
            recorder.finish()

    recorder = Recorder(decode(Orders, settings["orders"]), send, wait_to_be_ended)
    recorder.install(_undo)
    send(Message())
    atexit.register(finish)
    util.register_after_fork(recorder, lambda _: util.Finalize(None, finish, exitpriority=0))
