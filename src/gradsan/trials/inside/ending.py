"""How a process of a trial stops once it has done what was wanted of it."""

import os
import time

_WAIT_SECONDS = 30


def wait_to_be_ended() -> None:
    """The launcher ends all processes together.

    So no rank fails for the lack of another, and no parent runs its last lines.
    """
    time.sleep(_WAIT_SECONDS)
    os._exit(0)
