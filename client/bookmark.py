"""A rank's place in a job, from which a state for every rank can be made."""

import json
from dataclasses import astuple, dataclass

from feedline.client.shares import Steps
from feedline.pipeline.op import Json
from feedline.pipeline.place import Bookmark
from feedline.pipeline.state import State

NO_QUEUE_STATE = (
    "A first-come queue has no exact state, since who reads what depends on timing. For a job "
    "that resumes, pass consumer_index and num_consumers."
)
_UNEVEN = (
    "Inside an uneven last step the ranks are at different steps, so there is no exact state. "
    'Save after the epoch, or use last_step="drop" or "pad".'
)


@dataclass(frozen=True)
class RankBookmark(Bookmark):
    steps: Steps
    first: int
    """The node's own position at the origin of the steps."""
    position: int
    total: int | None
    detail: Json
    inexact: str = ""

    def state_at(self, position: int, finished: bool) -> State:
        steps, inexact = self.steps, self.inexact
        reached = steps.origin + (position - self.first) * steps.count
        if self.total is not None and (finished or reached >= steps.end(self.total)):
            if reached > self.total and steps.last_step == "uneven" and not finished:
                inexact = inexact or _UNEVEN
            reached, finished = steps.end(self.total), True
        detail = self.detail and ({**self.detail, "lanes": None} if finished else self.detail)
        return State(0, reached, finished, _text(detail), inexact)

    def to_json(self) -> Json:
        return {"steps": astuple(self.steps), "position": self.position, "detail": self.detail}


def _text(detail: Json) -> str:
    return json.dumps(detail, separators=(",", ":")) if detail else ""
