"""The programs that `overhead.py` measures. Each function sets one up, and returns the loop that is timed."""
