"""The exceptions that Feedline raises in its own name."""


class ServiceError(RuntimeError):
    """The service, or storage after its retries, is out of reach or cannot run the job."""


class RefusedError(ServiceError, ValueError):
    """The dispatcher refused a request that contradicts what it already has."""


class DivergenceError(ServiceError):
    """A replay kept or dropped other records than the first run, so positions have shifted."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "A replay of this stream diverged: it kept or dropped other records than the first "
            "run did, so going on would lose or repeat some. Filters, failures and generators "
            "must decide the same way each time they see a record, and files must not change. "
            "To give up this epoch and go on, call set_epoch with the next one."
        )


class StateError(ValueError):
    """A saved state is damaged, too new or from another pipeline, or no exact state exists."""


class CrashError(RuntimeError):
    """A record ended its executor's process each time it was tried."""
