"""Decoding, cropping and resizing images in one step, which skips what the result does not need."""

import io
import math
import operator
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    import cv2
    import simplejpeg
    from PIL import Image, UnidentifiedImageError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"feedline.images needs the module {error.name}, in the trainer and on every worker: "
        'pip install "feedline[images]".',
        name=error.name,
    ) from error

__all__ = ["MAX_PIXELS", "ImageError", "load", "random_resized_crop"]

# This is how executors ask for one thread, and OpenCV's own pool does not look at it.
if os.environ.get("OMP_NUM_THREADS") == "1":
    cv2.setNumThreads(1)

MAX_PIXELS = 150_000_000
"""An image or a `size` with more is refused before anything is decoded."""

# Pillow knows more, but some of those run other programs on the file.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
_HUFFMAN_FRAMES, _START_OF_SCAN, _END_OF_IMAGE = b"\xc0\xc1\xc2", 0xDA, b"\xff\xd9"
_MOST_SHRINK = 4
"""Beyond this a blur grows costly, and Pillow resizes."""
_SCRATCH_BYTES = 4 << 20
_UNWRITTEN = [251, 3, 247]
_CROP_ATTEMPTS = 10

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
Size = int | Sequence[int]
Box = tuple[int, int, int, int]
Pixels = NDArray[Any]


class ImageError(OSError):
    """The file is no image, or is damaged or too large. Give it to `ignore_errors` to drop those.

    >>> images = Dataset.from_sequence([b"text", b"P5 1 1 255 a"]).map(lambda data: load(data, 8))
    >>> len(list(images.ignore_errors(ImageError, log_warning=False)))
    1
    """


def load(path_or_bytes: Source, size: Size, box: Sequence[int] | None = None) -> Pixels:
    """Decodes, crops to `box` (left, top, right, bottom), and resizes to an RGB uint8 array.

    `size` is (height, width), or one number for both. EXIF orientation is not applied.

    >>> load(b"P5 2 1 255 \\x00\\xff", 1, box=(1, 0, 2, 1)).tolist()
    [[[255, 255, 255]]]
    """
    if box is None:
        return _load(
            path_or_bytes, _checked_size(size), lambda width, height: (0, 0, width, height)
        )
    corners = _checked_box(box)
    return _load(path_or_bytes, _checked_size(size), lambda width, height: corners)


def random_resized_crop(
    size: Size, scale: Sequence[float] = (0.08, 1.0), ratio: Sequence[float] = (3 / 4, 4 / 3)
) -> Callable[[Source, np.random.Generator], Pixels]:
    """A function for `random_map` that loads a random part of a path or of an image's bytes.

    The part's share of the area is uniform in `scale`, and its width over its height is
    log-uniform in `ratio`, as in torchvision.

    >>> files = Dataset.from_sequence([b"P5 2 2 255 abcd"])
    >>> next(iter(files.random_map(random_resized_crop(224)))).shape
    (224, 224, 3)
    """
    return RandomResizedCrop(_checked_size(size), _range("scale", scale), _range("ratio", ratio))


@dataclass(frozen=True)
class RandomResizedCrop:
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __call__(self, source: Source, rng: np.random.Generator) -> Pixels:
        return _load(source, self.size, lambda width, height: self.box(width, height, rng))

    def box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        (least, most), (tallest, widest) = self.scale, self.ratio
        for _ in range(_CROP_ATTEMPTS):
            share, shape, across, down = rng.random(4).tolist()
            area = width * height * (least + share * (most - least))
            aspect = tallest * (widest / tallest) ** shape
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(across * (width - w + 1)), int(down * (height - h + 1))
                break
        else:  # The largest central part with an allowed shape.
            w = max(1, min(width, round(height * widest)))
            h = max(1, min(height, round(width / tallest)))
            left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


def _load(source: Source, size: tuple[int, int], choose: Callable[[int, int], Box]) -> Pixels:
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        name = f"The image of {len(data)} bytes"
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            data, name = file.read(), os.fsdecode(source)
    else:
        raise TypeError(f"An image is given as a path or as bytes, not as {type(source).__name__}.")

    def box_within(width: int, height: int) -> Box:
        box = choose(width, height)
        if box[2] > width or box[3] > height:
            raise ValueError(f"{name} is {width} wide and {height} high, so it has no box {box}.")
        return box

    if frame := _plain_jpeg(data):
        box = box_within(frame.width, frame.height)
        if (pixels := _from_jpeg(bytearray(data), frame, box, size)) is not None:
            return pixels
        return _resized_by_pillow(_opened(data, name).crop(box), size)
    image = _opened(data, name)
    return _resized_by_pillow(image.crop(box_within(*image.size)), size)


class _Scratch(threading.local):
    """Memory for the steps in between. Faulting in fresh pages would add a fifth to the time."""

    def __init__(self) -> None:
        self._memory = np.empty((2, _SCRATCH_BYTES), np.uint8)

    def array(self, slot: int, height: int, width: int) -> Pixels:
        fits = height * width * 3 <= _SCRATCH_BYTES
        return np.ndarray((height, width, 3), np.uint8, self._memory[slot] if fits else None)


_scratch = _Scratch()


class _Frame(NamedTuple):
    height: int
    width: int
    offset: int
    """Of the height, in the file."""


def _plain_jpeg(data: bytes) -> _Frame | None:
    """The frame of a whole 8-bit grey or colour JPEG. Pillow reads or refuses all else."""
    frame, at = None, 2
    while data.startswith(b"\xff\xd8") and at + 10 <= len(data) and data[at] == 0xFF:
        marker, length, bits, height, width, channels = struct.unpack_from(">xBHBHHB", data, at)
        if marker == _START_OF_SCAN:  # From here, since a thumbnail has an end of its own.
            return frame if data.rfind(_END_OF_IMAGE, at) > 0 else None
        if marker in _HUFFMAN_FRAMES:
            if frame or bits != 8 or channels not in (1, 3) or not 0 < width * height <= MAX_PIXELS:
                return None
            frame = _Frame(height, width, at + 5)
        at += 2 + length
    return None


def _from_jpeg(data: bytearray, frame: _Frame, box: Box, size: tuple[int, int]) -> Pixels | None:
    """None if simplejpeg cannot read it, as with an unusual subsampling."""
    left, top, right, bottom = box
    # The DCT can give a half, a quarter or an eighth. Its other fractions are slower than all of
    # it. They are asked for by size, which tells them apart only from 8 columns up.
    room = min((bottom - top) // size[0], (right - left) // size[1], frame.width // 8)
    step = 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1
    # Told that the image ends with the box, the decoder skips the rest, with a warning.
    struct.pack_into(">H", data, frame.offset, bottom)
    height, width = -(-bottom // step), -(-frame.width // step)
    pixels = _scratch.array(0, height, width)
    # After a warning, simplejpeg does not report an error that stops it, so that is looked for.
    pixels[-1, -1] = _UNWRITTEN
    try:
        simplejpeg.decode_jpeg(
            data,
            fastdct=True,
            fastupsample=True,
            min_height=height if step > 1 else 0,
            min_width=width if step > 1 else 0,
            buffer=pixels,
            strict=False,
        )
    except ValueError:
        return None
    if pixels[-1, -1].tolist() == _UNWRITTEN:
        return None
    part = pixels[top // step :, left // step : -(-right // step)]
    corner = left % step / step, top % step / step
    return _resized(part, *corner, (right - left) / step, (bottom - top) / step, size)


def _resized(
    pixels: Pixels, left: float, top: float, width: float, height: float, size: tuple[int, int]
) -> Pixels:
    """Resizes a part that may begin and end within the outermost pixels."""
    shrink_x, shrink_y = width / size[1], height / size[0]
    if max(shrink_x, shrink_y) > _MOST_SHRINK:
        box = left, top, left + width, top + height
        return _resized_by_pillow(Image.fromarray(pixels), size, box)
    # The binomial blur that is nearest to what bilinear sampling lacks of Pillow's filter. OpenCV's
    # own antialiased resize, INTER_AREA, takes three times as long as both steps.
    taps = [2 * round((shrink**2 - 1) / 3) + 1 for shrink in (shrink_x, shrink_y)]
    if taps != [1, 1]:
        pixels = cv2.GaussianBlur(pixels, taps, 0, _scratch.array(1, *pixels.shape[:2]))
    if (height, width) == pixels.shape[:2]:
        return cv2.resize(pixels, size[::-1])
    to_source = [[shrink_x, 0, left + (shrink_x - 1) / 2], [0, shrink_y, top + (shrink_y - 1) / 2]]
    flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
    return cv2.warpAffine(pixels, np.array(to_source), size[::-1], flags=flags, borderMode=border)


def _resized_by_pillow(
    image: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float] | None = None
) -> Pixels:
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR, box))


def _opened(data: bytes, name: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("its samples are signed or of 32 bits, and have no known range")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        # Straight from a palette with transparency, Pillow warns.
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except Image.DecompressionBombError:
        raise ImageError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        problem = f"has no valid header of any of {', '.join(_FORMATS)}" if data else "is empty"
        raise ImageError(f"{name} {problem}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise ImageError(f"{name} cannot be decoded: {error}.") from error


def _integers(values: Any) -> tuple[int, ...]:
    """Empty unless all are integers."""
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        return ()


def _checked_size(size: Size) -> tuple[int, int]:
    match _integers(size if isinstance(size, Iterable) else (size, size)):
        case (height, width) if height > 0 and width > 0 and height * width <= MAX_PIXELS:
            return height, width
    raise ValueError(
        f"size must be a positive integer or (height, width), of at most {MAX_PIXELS:,} pixels, "
        f"not {size!r}."
    )


def _checked_box(box: Sequence[int]) -> Box:
    match _integers(box):
        case (left, top, right, bottom) if 0 <= left < right and 0 <= top < bottom:
            return left, top, right, bottom
    raise ValueError(
        "box must be four integers (left, top, right, bottom), with 0 <= left < right and "
        f"0 <= top < bottom, not {box!r}."
    )


def _range(name: str, bounds: Sequence[float]) -> tuple[float, float]:
    match bounds:
        case (int() | float() as low, int() | float() as high) if 0 < low <= high < math.inf:
            return float(low), float(high)
    raise ValueError(
        f"{name} must be two numbers (low, high), with 0 < low <= high, not {bounds!r}."
    )
