"""One file for each op: an immutable description, and beneath it the node that runs it."""
