"""Finds out what this system can enforce, by trying it."""

import os
import sys
import time

from gradsan.trials.sandbox import sandbox
from gradsan.trials.sandbox.containment import Containment, Program

# A filter that cannot read the call's arguments would refuse this with another error.
_PROBE = """
import errno, socket, sys
sys.exit(socket.socket(socket.AF_UNIX).connect_ex("/dev/null/no-socket") != errno.ENOTDIR)
"""
_PROBE_SECONDS = 30


def strongest(*, allows_network: bool) -> Containment:
    return next(
        filter(_works, _candidates(allows_network)), Containment(allows_network=allows_network)
    )


def _candidates(allows_network: bool) -> list[Containment]:
    """Best first."""
    if sys.platform != "linux":
        return []
    mounted = []
    if not allows_network:
        mounted.append(Containment(has_mounts=True, has_own_network=True, has_filter=True))
        mounted.append(Containment(has_mounts=True, has_own_network=True))
    mounted.append(Containment(has_mounts=True, has_filter=True, allows_network=allows_network))
    filtered = Containment(has_filter=True, allows_network=allows_network)
    if os.environ.get("GRADSAN_SCRATCH") == "python":
        return [filtered]
    return [*mounted, filtered, Containment(has_mounts=True, allows_network=allows_network)]


def _works(containment: Containment) -> bool:
    with sandbox.opened(containment) as box:
        box.start(Program([sys.executable, "-ISc", _PROBE], dict(os.environ)))
        deadline = time.monotonic() + _PROBE_SECONDS
        while not box.has_ended and time.monotonic() < deadline:
            time.sleep(sandbox.POLL_SECONDS)
        return box.stop().status == 0
