"""Where files are kept: retries, and keeping credentials out of every message."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from feedline.pipeline.errors import ServiceError

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.1, 0.3, 1, 2, 4, 8)
"""The pauses between attempts."""

_log = logging.getLogger("feedline")
_HOPELESS = (PermissionError, ImportError, TypeError, ValueError, NotImplementedError)
_SHORTEST_SECRET = 4
# A user without a password is no secret (abfs://container@account), except as an HTTP token.
_URL_SECRETS = re.compile(
    r"(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@|\?[\w.%-]+=[^\s'\"]*"
)


def redacted(text: str) -> str:
    """The text without the passwords and query strings of the URLs in it.

    >>> redacted("https://me:secret@host/a.csv?signature=secret")
    'https://host/a.csv'
    """
    return _URL_SECRETS.sub("", text) if "://" in text else text


class Store:
    """The file system that a URL names, or with no URL the local one."""

    def __init__(self, url: str = "", options: Mapping[str, Any] | None = None) -> None:
        self._url = url
        self._options = dict(options or {})

    @property
    def local(self) -> bool:
        return not self._url

    def connect(self) -> tuple[Any, str]:
        """The fsspec file system, and the URL's path in it."""
        import fsspec

        system, path = fsspec.core.url_to_fs(self._url, **self._options)
        return system, path

    def attempt(self, what: str, action: Callable[[], T], check: Callable[[], None]) -> T:
        """Retries `action`, and then raises ServiceError. `check` may raise to stop sooner."""
        # Over HTTP, a dropped connection looks like a missing file.
        hopeless = (*_HOPELESS, FileNotFoundError) if self.local else _HOPELESS
        tries = 0
        for pause in (*RETRY_SECONDS, None):
            tries += 1
            check()
            try:
                return action()
            except ServiceError:
                raise
            except Exception as error:
                cause = self._without_secrets(f"{type(error).__name__}: {error}").rstrip(".")
                if pause is None or isinstance(error, hopeless):
                    break
            _log.warning("Could not %s (%s). Trying again in %g s.", what, cause, pause)
            time.sleep(pause)
        advice = (
            "Every worker needs the file at this path"
            if self.local
            else "Check the URL, storage_options, and that every worker can reach the storage"
        )
        # Outside the handler, so that the original and its secrets are not chained to this.
        raise ServiceError(
            f"Could not {what}{f' in {tries} tries' * (tries > 1)}: {cause}. {advice}."
        )

    def _without_secrets(self, text: str) -> str:
        in_url = re.split("[:@?&=]", ":".join(_URL_SECRETS.findall(self._url)))
        text = redacted(text)
        for secret in sorted({*in_url, *_strings(self._options)}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


class File(NamedTuple):
    """A file as it was when it was listed."""

    url: str
    """May hold credentials. Show `name`."""
    size: int
    store: Store
    path: str
    """Within the store."""

    @property
    def name(self) -> str:
        return redacted(self.url)

    def __repr__(self) -> str:
        return f"<File {self.name}>"
