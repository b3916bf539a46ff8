"""The exceptions that Feedline raises in its own name."""


class ServiceError(RuntimeError):
    """The service, or storage after its retries, is out of reach or cannot run the job.

    >>> try:
    ...     from_dataset_id(None, "never registered")
    ... except ServiceError as error:
    ...     print(error)
    The dispatcher has no dataset 'never registered'. Register it with register_dataset.
    """


class RefusedError(ServiceError, ValueError):
    """The dispatcher refused a request that contradicts what it already has."""


class DivergenceError(ServiceError):
    """A replay kept or dropped other records than the first run, so positions have shifted.

    >>> evens, odds = (Dataset.range(9).filter(lambda x, r=r: x % 2 == r) for r in (0, 1))
    >>> next(iter(evens))
    0
    >>> odds.load_state_dict(evens.state_dict())
    >>> try:
    ...     list(odds)
    ... except DivergenceError:
    ...     odds.set_epoch(odds.epoch + 1)
    >>> list(odds)
    [1, 3, 5, 7]
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "A replay of this stream diverged: it kept or dropped other records than the first "
            "run did, so going on would lose or repeat some. Filters, failures and generators "
            "must decide the same way each time they see a record, and files must not change. "
            "To give up this epoch and go on, call set_epoch with the next one."
        )


class StateError(ValueError):
    """A saved state is damaged, too new or from another pipeline, or no exact state exists.

    >>> try:
    ...     Dataset.range(3).load_state_dict(Dataset.range(4).state_dict())
    ... except StateError:
    ...     print("another pipeline")
    another pipeline
    """


class CrashError(RuntimeError):
    """A record ended its executor's process each time it was tried.

    >>> import os
    >>> crashing = Dataset.range(3).map(lambda i: os._exit(1) if i == 1 else i)
    >>> list(crashing.ignore_errors(CrashError, log_warning=False).distribute())
    [0, 2]
    """
