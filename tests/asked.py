"""Counts a detector's questions. Most cost a snapshot of a graph or a search of the heap."""

from collections import Counter


class Asked:
    """Stands in for a context or a holding variable, and counts in `times` what is asked of it."""

    def __init__(self, subject=None):
        self.subject, self.times = subject, Counter()

    def __call__(self, subject):
        """From now on it stands in for this one."""
        self.subject = subject
        return self

    def __getattr__(self, name):
        self.times[name] += 1
        return getattr(self.subject, name)
