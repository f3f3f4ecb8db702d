"""Mistakes as they are met in the wild, and correct programs that are as close to them as can be.

There is a module for each kind that tests/cases has few programs for. Its SETUP goes before each program of its two
tables, FAULTY and LOOK_ALIKES. `# here` is on the line at fault, as the kind reckons it: for a forbidden
operation, say, that is where the tensor was made.
"""
