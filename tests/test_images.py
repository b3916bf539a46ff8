"""`feedline.images` beside Pillow, on generated images."""

import doctest
import io
import pickle
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFilter

import feedline as fl
from feedline import images
from feedline.images import ImageError, load, random_resized_crop
from feedline.transport.fingerprint import fingerprint


def picture(width=203, height=157):
    """Smooth colours under fine detail in brightness, as in a photograph."""
    rng = np.random.default_rng(0)
    colours = Image.fromarray(rng.integers(40, 216, (5, 6, 3), np.uint8)).resize((width, height))
    detail = Image.fromarray(rng.integers(0, 256, (height, width), np.uint8))
    detail = np.asarray(detail.filter(ImageFilter.GaussianBlur(1)), int)[..., None] - 128
    return Image.fromarray((colours + detail).clip(0, 255).astype(np.uint8))


def encoded(image, form="JPEG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def error_beside_pillow(data, size, box=None):
    expected = Image.open(io.BytesIO(data)).convert("RGBA").convert("RGB").crop(box)
    expected = np.asarray(expected.resize(size[::-1], Image.Resampling.BILINEAR), int)
    pixels = load(data, size, box)
    assert (pixels.shape, pixels.dtype) == ((*size, 3), np.uint8)
    assert pixels.flags.writeable and pixels.flags.c_contiguous
    return np.abs(pixels - expected).mean()


PICTURE = picture()
JPEG = encoded(PICTURE, quality=90)
JPEGS = {
    "4:2:0": JPEG,
    "4:2:2": encoded(PICTURE, subsampling=1),
    "4:4:4": encoded(PICTURE, subsampling=0, quality=100),
    "rgb": encoded(PICTURE, keep_rgb=True),
    "grey": encoded(PICTURE.convert("L")),
    "progressive": encoded(PICTURE, progressive=True),
    "restart markers": encoded(PICTURE, restart_marker_rows=1),
    "progressive with restart markers": encoded(PICTURE, progressive=True, restart_marker_blocks=3),
    "bytes after the end": JPEG + bytes(100),
}


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_agrees_with_pillow_without_using_it(kind, monkeypatch):
    monkeypatch.delattr(images, "_opened")
    for box in None, (13, 21, 150, 110), (100, 0, 203, 17), (202, 156, 203, 157):
        for size in (224, 224), (90, 120), (60, 40), (30, 30), (9, 11), (3, 300), (1, 1):
            assert error_beside_pillow(JPEGS[kind], size, box) < 3.5, (box, size)


@pytest.mark.parametrize("kind", JPEGS)
def test_skipping_the_rows_below_the_box_changes_no_pixel(kind):
    whole = load(JPEGS[kind], (157, 203))
    for bottom in 1, 15, 16, 17, 100:
        assert np.array_equal(load(JPEGS[kind], (bottom, 203), (0, 0, 203, bottom)), whole[:bottom])


@pytest.mark.parametrize("size", [100, 48, 24, 12])
def test_a_box_is_not_moved_by_decoding_at_a_smaller_scale(size):
    ramp = encoded(Image.fromarray(np.add(*np.indices((128, 128))).astype(np.uint8)), quality=98)
    assert error_beside_pillow(ramp, (size, size), (7, 15, 108, 116)) < 1


@pytest.mark.parametrize("width", [140, 100, 70, 30])
def test_stripes_too_fine_for_the_result_become_grey(width):
    stripes = encoded(Image.fromarray(np.tile(np.uint8([0, 255]), (8, 128))), quality=95)
    assert np.ptp(load(stripes, (8, width))[:, 2:-2]) < 16


def test_tiny_and_large_jpegs():
    for width, height in (1, 1), (2, 40), (7, 7), (9, 9), (17, 3), (1500, 1000):
        data = encoded(picture(width, height).convert("L"))
        for size in (1, 1), (2, 2), (height, width):
            assert error_beside_pillow(data, size) < 4


def ycck():
    data = bytearray(encoded(PICTURE.convert("CMYK")))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


OTHERS = {
    "cmyk": encoded(PICTURE.convert("CMYK")),
    "ycck": ycck(),
    "junk between segments": JPEG[:20] + b"junk" + JPEG[20:],
    "palette": encoded(PICTURE.quantize(), "PNG", transparency=bytes(range(256))),
    **{mode: encoded(PICTURE.convert(mode), "PNG") for mode in ("RGB", "RGBA", "LA", "L", "1")},
    **{form: encoded(PICTURE, form) for form in ("GIF", "BMP", "WEBP", "TIFF", "PPM")},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OTHERS)
def test_other_images_equal_pillows_whatever_their_name(kind, tmp_path):
    assert error_beside_pillow(OTHERS[kind], (50, 60), (3, 4, 150, 100)) == 0
    (path := tmp_path / "image.jpg").write_bytes(OTHERS[kind])
    assert np.array_equal(load(path, 20), load(memoryview(OTHERS[kind]), 20))


def test_16_bits_are_scaled_and_not_clipped():
    data = encoded(Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])), "PNG")
    assert load(data, (1, 3)).tolist() == [[[0] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_exif_orientation_is_not_applied(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, plain = encoded(PICTURE, form, exif=exif), encoded(PICTURE, form)
    assert np.array_equal(load(turned, 50), load(plain, 50))


def claiming(data, side):
    """The file with another size in its header."""
    if data.startswith(b"\x89PNG"):
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]


BAD = {
    "empty": (b"", "is empty"),
    "text": (b"<html>Not found</html>", "no valid header"),
    "postscript": (encoded(PICTURE, "EPS"), "no valid header"),
    "cut in the header": (JPEG[:200], "Truncated"),
    "cut below the box": (JPEG[:-500], "truncated"),
    "cut, with a thumbnail": (encoded(PICTURE, exif=b"Exif\0\0" + JPEG)[:-500], "truncated"),
    "cut progressive": (JPEGS["progressive"][:-500], "truncated"),
    "cut png": (OTHERS["RGB"][:-500], "truncated"),
    "bad table": (JPEG.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"), "broken"),
    "floats": (encoded(PICTURE.convert("F"), "TIFF"), "no known range"),
    "jpeg bomb": (claiming(JPEG, 13_000), "150,000,000 pixels"),
    "png bomb": (claiming(OTHERS["RGB"], 13_000), "150,000,000 pixels"),
    "larger bomb": (claiming(JPEG, 65_000), "150,000,000 pixels"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named(kind, tmp_path):
    data, problem = BAD[kind]
    (path := tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(ImageError, match=f"^{re.escape(str(path))} .*{problem}"):
        load(path, 8, (0, 0, 8, 8))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "restart markers"])
def test_a_damaged_jpeg_fails_or_shows_nothing_of_the_image_before(kind):
    rng, outcomes = np.random.default_rng(0), set()
    black, white = [
        encoded(Image.new("RGB", PICTURE.size, colour)) for colour in ("black", "white")
    ]
    for _ in range(100):
        data = np.frombuffer(JPEGS[kind], np.uint8).copy()
        data[rng.integers(170, [700, len(data), len(data)])] = rng.choice([0, 0xFF, 0xC4, 77], 3)
        try:
            _, first, _, second = [load(x, 150) for x in (black, data.data, white, data.data)]
        except ImageError:
            outcomes.add("failed")
        else:
            outcomes.add("same" if np.array_equal(first, second) else "differs")
    assert outcomes == {"failed", "same"}


def test_bad_arguments(tmp_path):
    for size in 0, -1, 2.5, None, "ab", (1,), (1, 2, 3), (8, 0), 20_000:
        with pytest.raises(ValueError, match="size must be"):
            load(JPEG, size)
    for box in (0, 0, 0, 5), (5, 0, 4, 5), (-1, 0, 5, 5), (0, 0, 5), (0, 0, 5.5, 5), 3:
        with pytest.raises(ValueError, match="box must be"):
            load(JPEG, 8, box)
    for data in JPEG, OTHERS["RGB"]:
        (path := tmp_path / "small.jpg").write_bytes(data)
        with pytest.raises(ValueError, match=r"small\.jpg is 203 wide and 157 high"):
            load(str(path), 8, np.array([0, 0, 10, 158]))
    for name in "scale", "ratio":
        for bounds in (0, 1), (1, 0.5), (0.5, float("nan")), 0.5, ("a", "b"):
            with pytest.raises(ValueError, match=f"{name} must be"):
                random_resized_crop(8, **{name: bounds})
    with pytest.raises(TypeError, match="path or as bytes, not as int"):
        load(0, 8)
    with pytest.raises(FileNotFoundError, match=r"absent\.jpg"):
        load(tmp_path / "absent.jpg", 8)


def test_results_share_no_memory_between_calls_or_threads():
    def read(size):
        return load(JPEG, size)

    sizes = [(157, 203), (90, 110), (40, 40)] * 30
    expected = [read(size).copy() for size in sizes]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(np.array_equal, list(threads.map(read, sizes)), expected))


def test_crops_are_uniform_in_area_and_place_and_log_uniform_in_shape():
    crop, rng = random_resized_crop(8, scale=(0.1, 0.4), ratio=(0.5, 2)), np.random.default_rng(0)
    left, top, right, bottom = np.array([crop.box(1000, 1000, rng) for _ in range(4000)]).T
    width, height = right - left, bottom - top
    area, shape = (width * height / 1e6 - 0.1) / 0.3, (np.log2(width / height) + 1) / 2
    for draws in area, shape, left / (1000 - width), top / (1000 - height):
        assert np.abs(np.sort(draws) - np.linspace(0, 1, 4000)).max() < 0.04


def test_where_no_crop_fits_it_takes_the_centre():
    crop, rng = random_resized_crop(8), np.random.default_rng(0)
    assert crop.box(1000, 30, rng) == (480, 0, 520, 30)
    assert crop.box(30, 1000, rng) == (0, 480, 30, 520)
    assert crop.box(1, 1, rng) == (0, 0, 1, 1)


def test_crops_repeat_on_executors_and_compare_by_their_settings():
    crop = random_resized_crop(16)
    assert fingerprint(pickle.loads(pickle.dumps(crop))) == fingerprint(
        random_resized_crop([16, 16])
    )
    assert fingerprint(crop) != fingerprint(random_resized_crop(16, scale=(0.5, 1)))
    files = fl.Dataset.from_sequence([JPEG, b"", JPEG, OTHERS["RGB"]])
    dataset = files.random_map(crop).ignore_errors(ImageError, log_warning=False)
    with (
        fl.LocalCluster(workers=1) as cluster,
        dataset.distribute(cluster.address, lanes=1) as loader,
    ):
        served = list(loader)
    assert np.array_equal(served, list(dataset))
    assert len({pixels.tobytes() for pixels in served}) == 3


def test_a_missing_package_gives_the_command():
    program = "import sys; sys.modules['cv2'] = None; import feedline.images"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "feedline[images]"' in result.stderr.splitlines()[-1]


def test_docstring_examples_run():
    failed, attempted = doctest.testmod(images, extraglobs={"Dataset": fl.Dataset})
    assert attempted and not failed
