"""Which graphs pile up, and what would show that they are not leaked after all.

A pile is the graphs that one variable holds. It is spent if backward calls have gone through it,
as with a list of losses. It is unused if none has, as with the outputs of a validation loop. But
the log-probabilities of an episode look just like those, until their backward call comes.
"""
