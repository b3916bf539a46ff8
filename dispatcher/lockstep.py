"""Catches ranks that would together lose or repeat data.

Comparing every pair would cost a million steps at each epoch of a thousand ranks. So a rank is
compared with witnesses only: for each pass, the rank that read most and the one that left first.
"""

from feedline.dispatcher.records import Consumer, Job, Mark

_READ_AHEAD_STEPS = 64
"""Ranks that leave an epoch together can be this far apart, through prefetchers of their own."""


def conflict(job: Job, rank: Consumer) -> str:
    """Takes in the passes that a rank has just reported. Says what is wrong, if anything is."""
    _mark(job, rank, _marks_of(rank))
    for trainer, kind, epoch, start in rank.marks:
        read, left = (trainer, "read", epoch, start), (trainer, "left", epoch, start)
        stayer = rank if kind == "read" else job.witnesses.get(read)
        leaver = rank if kind == "left" else job.witnesses.get(left)
        if leaver and stayer and leaver.index != stayer.index:
            steps = leaver.marks[left]
            if stayer.marks[read] > steps + (1 if steps <= 1 else _READ_AHEAD_STEPS):
                return (
                    f"Rank {leaver.index} left epoch {epoch} after {steps} step(s) and went on to "
                    f"epoch {leaver.passes[-1].epoch}, while rank {stayer.index} kept reading, so "
                    "part of the data would be lost. Every pass counts, even next(iter(loader)): "
                    "make it on all ranks, or call set_epoch before each epoch."
                )
    return _started_apart(job, rank)


def forget(job: Job, rank: Consumer) -> None:
    _mark(job, rank, {})
    if job.starters.get(rank.trainer) is rank:
        del job.starters[rank.trainer]


def _marks_of(rank: Consumer) -> dict[Mark, int]:
    marks: dict[Mark, int] = {}
    for report in rank.passes:
        read = (rank.trainer, "read", report.epoch, report.start)
        marks[read] = max(report.steps, marks.get(read, 0))
    for report in {report.epoch: report for report in rank.passes}.values():
        if not report.finished and report is not rank.passes[-1]:
            marks[rank.trainer, "left", report.epoch, report.start] = report.steps
    return marks


def _mark(job: Job, rank: Consumer, marks: dict[Mark, int]) -> None:
    for mark in rank.marks.keys() - marks.keys():
        if job.witnesses.get(mark) is rank:
            del job.witnesses[mark]
    rank.marks = marks
    for mark, steps in marks.items():
        theirs = job.witnesses.setdefault(mark, rank).marks[mark]
        if steps > theirs if mark[1] == "read" else steps < theirs:
            job.witnesses[mark] = rank


def _started_apart(job: Job, rank: Consumer) -> str:
    if rank.first_pass is None:  # A peek is no beginning.
        begun = (
            (each.epoch, each.start) for each in rank.passes if each.finished or each.steps > 1
        )
        rank.first_pass = next(begun, None)
    if not (rank.original and rank.first_pass):
        return ""
    other = job.starters.setdefault(rank.trainer, rank)
    if other.first_pass == rank.first_pass:
        return ""
    starts = (
        f"rank {each.index} at position {each.first_pass[1]} of epoch {each.first_pass[0]}"
        for each in (rank, other)
        if each.first_pass
    )
    return (
        f"The ranks began at different places: {' and '.join(starts)}. Load the same state, and "
        "make the same passes (next(iter(loader)) is one), on every rank."
    )
