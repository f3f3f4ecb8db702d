"""Turns intents into syntax, with libcst.

Under `gradsan run` and `gradsan fix` only the launcher does that, and never the user's process.
"""
