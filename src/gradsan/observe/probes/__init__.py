"""Each probe watches one thing outside the graph, if some kind needs its events."""
