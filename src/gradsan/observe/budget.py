"""How much gradsan may spend on the closer looks that are not needed to keep a promise.

Work is counted in nodes walked and ops traced, and not timed. So a program that stays within the
free amount is watched alike on every machine, and a slow machine only earns more looks.
"""

import time

FREE_WORK = 100_000
"""Enough for all the early looks at a graph of about 6,000 nodes."""
SHARE_OF_RUN = 0.02
_SECONDS_PER_UNIT = 15e-6


class Budget:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent = 0

    def spend(self, work: int) -> None:
        self._spent += work

    @property
    def has_room(self) -> bool:
        seconds_earned = SHARE_OF_RUN * (time.monotonic() - self._began)
        return self._spent < FREE_WORK + seconds_earned / _SECONDS_PER_UNIT
