"""From a finding to an edit: what to change, how to write it, and which edits a trial confirms."""
