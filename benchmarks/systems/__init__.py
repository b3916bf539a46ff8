"""How each system serves `function(0), function(1), ...` from worker processes.

A system's package is imported only inside the function that starts it: any may be missing, and
none should weigh on another's memory.
"""

WORKERS = 2
ENDLESS = 10**9  # More elements than any window reads.
