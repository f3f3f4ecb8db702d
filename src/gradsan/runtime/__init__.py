"""The session: it hands events to detectors, and their findings to a ledger."""
