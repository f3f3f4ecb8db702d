"""Questions to the live process, answered in plain data."""
