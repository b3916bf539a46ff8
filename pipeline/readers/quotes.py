"""Finding where a CSV file can be cut. Only the quotes before a line say if it is in a field."""

import io

import numpy as np

_SCANNED_AT_ONCE = 1 << 20


def record_starts(
    opened: io.BufferedReader, wanted: list[int], delimiter: str, quote: str
) -> list[int]:
    """The start of a record at or after each wanted offset, for a file that stands at a record.

    Counting quotes is right only while each one opens, closes or is doubled. After the first that
    does not, as in `5" disk`, there are no more cuts.
    """
    beside_quote = np.zeros(256, bool)
    beside_quote[list(f"{delimiter}{quote}\r\n".encode())] = True
    starts: list[int] = []
    offset, quotes_before = opened.tell(), 0
    while wanted and (data := opened.read(_SCANNED_AT_ONCE) + opened.readline(_SCANNED_AT_ONCE)):
        if not data.endswith(b"\n") and opened.peek(1):
            break  # In lines this long, a quote's neighbour may be out of sight.
        quotes = np.empty(0, np.intp)
        if quote.encode() in data:
            padded = np.frombuffer(b"\n" + data + b"\n", np.uint8)
            quotes = np.flatnonzero(padded[1:-1] == ord(quote))
            opening, closing = quotes[quotes_before % 2 :: 2], quotes[1 - quotes_before % 2 :: 2]
            stray = [
                opening[~beside_quote[padded[opening]]],
                closing[~beside_quote[padded[closing + 2]]],
            ]
            if (first := min((each[0] for each in stray if len(each)), default=None)) is not None:
                data, wanted = data[:first], [each for each in wanted if each < offset + first]
        end = 0
        while wanted and (end := data.find(b"\n", max(end, wanted[0] - offset - 1)) + 1):
            if (quotes_before + quotes.searchsorted(end)) % 2 == 0:
                starts.append(offset + end)
                wanted = [each for each in wanted if each > offset + end]
        if len(quotes) and quotes[-1] >= len(data):
            break
        offset, quotes_before = offset + len(data), quotes_before + len(quotes)
    return starts
