"""Comparing the signatures of pipelines. The dispatcher does so too, and needs no NumPy."""

import difflib


def difference(theirs: str, ours: str) -> str:
    """The first difference between two signatures, if there is one."""
    old, new = theirs.splitlines(), ours.splitlines()
    for change, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if change != "equal":
            had, has = (", ".join(lines[:3]) or "nothing" for lines in (old[a:b], new[c:d]))
            return f"that one has {had} where this one has {has}"
    return ""
