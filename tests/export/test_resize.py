from random import Random

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nas.cost.resize import estimate_resize_cost
from nas.data.frames import Frames
from nas.data.load import DataOptions, read_frames
from nas.data.pixels import attach_sensor, preprocess_image, stream_pixels
from nas.export.resize import is_resize_exact
from nas.sensor import DEFAULT_FRAMING, PIXEL_FORMATS, Framing, Sensor, get_delivered_sensor
from nas.sensor.filters import build_filters
from tests.helpers.compilers import SANITISED, WARNINGS, run_sanitised, run_tool, write_sources
from tests.helpers.emulator import build_for_cortex_m, run_on_cortex_m
from tests.helpers.resize import count_resize_instructions, parse_resized_frames, render_resize_sources
from tests.helpers.sensors import simulate_sensor_rows

CROP = Framing(fit="crop")
PAD = Framing(fit="pad")
# The instructions that the first release's resize took row by row, from 320×320 RGB to each resolution.
FIRST_RELEASE_INSTRUCTIONS = {32: 3_958_285, 64: 5_466_958}


def make_frames(width, height):
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return [noise, np.full_like(noise, 255), noise // 128 * 255]


def resize_in_c(directory, sensor, resolution, rows, framing=DEFAULT_FRAMING):
    """The network's input for each frame's bytes, in 0..255, from a sanitised build for the host."""
    sources = render_resize_sources(sensor, resolution, framing)
    write_sources(sources, directory)
    c_files = [name for name in sources if name.endswith(".c")]
    run_tool("gcc", "-std=c99", *WARNINGS, *SANITISED, *c_files, "-o", "resize", cwd=directory)
    return parse_resized_frames(run_sanitised(directory / "resize", b"".join(rows)), len(rows), resolution)


def read_training_pixels(directory, frames, sensor, resolution, framing):
    paths = [str(directory / f"{index}.png") for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        Image.fromarray(frame).save(path)
    [pixels] = stream_pixels(Frames(pd.DataFrame({"path": paths}), (), sensor=sensor, framing=framing), [resolution])
    return pixels[resolution]


@pytest.mark.parametrize(
    ("width", "height", "resolution", "framing"),
    [
        (641, 480, 224, CROP),
        (97, 336, 56, PAD),
        (64, 64, 64, DEFAULT_FRAMING),
        (65, 48, 64, DEFAULT_FRAMING),
        (20, 48, 224, PAD),
        (8192, 8, 16, PAD),
        (8, 2000, 16, DEFAULT_FRAMING),
        (256, 144, 32, Framing(roi=[111, 3, 145, 140])),
    ],
)
def test_c_resize_equals_pillow(tmp_path, width, height, resolution, framing):
    frames = make_frames(width, height)
    rows = [frame.tobytes() for frame in frames]
    resized = resize_in_c(tmp_path, Sensor(size=(width, height)), resolution, rows, framing)
    expected = [preprocess_image(Image.fromarray(frame), resolution, framing=framing) for frame in frames]
    assert np.array_equal(resized, expected)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize(
    ("size", "bits", "resolution", "framing"),
    [((94, 68), 8, 24, CROP), ((46, 54), 10, 32, Framing(fit="pad", roi=[6, 2, 36, 50]))],
)
def test_c_resize_equals_training_pixels(tmp_path, pixel_format, size, bits, resolution, framing):
    is_packed = Sensor(size=size, format=pixel_format).is_packed
    sensor = Sensor(size=size, format=pixel_format, bits=8 if is_packed else bits)
    frames = make_frames(*size)
    rows = [simulate_sensor_rows(frame, sensor).tobytes() for frame in frames]
    resized = resize_in_c(tmp_path, sensor, resolution, rows, framing)
    assert (resized == read_training_pixels(tmp_path, frames, sensor, resolution, framing)).all()


@pytest.mark.parametrize("pixel_format", ["rgb", "rgb565_be", "yuv422", "grey", "bayer_grbg"])
def test_hardware_resize_only_unpacks(tmp_path, pixel_format):
    framing = Framing(resize="hardware")
    sensor = Sensor(size=(32, 32) if pixel_format.startswith("bayer") else (96, 64), format=pixel_format)
    delivered = get_delivered_sensor(sensor, 16, framing)
    # A grey camera is modelled as converting before it resizes, so these frames are grey already.
    frames = [frame[..., [0, 0, 0]] if sensor.channels == 1 else frame for frame in make_frames(*sensor.size)[:1]]
    scaled = np.asarray(Image.fromarray(frames[0]).resize(delivered.size, Image.BILINEAR))

    unpacked = resize_in_c(tmp_path, sensor, 16, [simulate_sensor_rows(scaled, delivered).tobytes()], framing)

    assert (unpacked == read_training_pixels(tmp_path, frames, sensor, 16, framing)).all()
    assert not (tmp_path / "nas_resize.c").exists()
    assert estimate_resize_cost(sensor, 16, framing) == (0, 0, 0)


def test_yuv_conversion_matches_jpeg_colour_space(tmp_path):
    rows = np.random.default_rng(0).integers(256, size=(32, 32, 2), dtype=np.uint8)
    planes = [rows[..., 0], rows[:, ::2, 1].repeat(2, axis=1), rows[:, 1::2, 1].repeat(2, axis=1)]
    expected = Image.merge("YCbCr", [Image.fromarray(plane.copy()) for plane in planes]).convert("RGB")
    [converted] = resize_in_c(tmp_path, Sensor(size=32, format="yuv422"), 32, [rows.tobytes()])
    assert np.abs(converted - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("pixel_format", "bits", "shift"), [("bayer_grbg", 10, 0), ("bayer_bggr", 12, 4), ("grey", 14, 0)]
)
def test_raw_frames_are_read_as_in_c(tmp_path, pixel_format, bits, shift):
    sensor = Sensor(size=(48, 40), format=pixel_format, bits=bits)
    raw = np.random.default_rng(0).integers(1 << bits, size=(4, 40, 48), dtype="<u2")
    for number, frame in enumerate(raw):
        Image.fromarray(frame << shift).save(tmp_path / f"{number}.png")
    (tmp_path / "frames.csv").write_text("path\n0.png\n1.png\n2.png\n3.png\n")

    frames = attach_sensor(read_frames([tmp_path / "frames.csv"], DataOptions().with_sensor(sensor)), sensor)

    assert frames.warnings[-1].code == "native_sensor_frames"
    assert (resize_in_c(tmp_path, sensor, 16, list(map(bytes, raw))) == next(stream_pixels(frames, [16]))[16]).all()


def test_resize_tables_equal_pillow():
    random = Random(0)
    for _ in range(25):
        sensor = Sensor(size=(random.randint(8, 400), random.randint(8, 400)))
        framing = Framing(fit=random.choice(["crop", "stretch", "pad"]))
        assert is_resize_exact(sensor, random.randrange(16, 129, 8), framing)


def test_windows_are_monotonic_and_keep_two_rows_open():
    random = Random(0)
    for side in [8, 8192, *random.sample(range(8, 2000), 40)]:
        resolution = random.randrange(16, 225, 8)
        filters = build_filters(Sensor(size=side), resolution, DEFAULT_FRAMING)
        edges = np.array([(first, first + len(weights)) for first, weights in filters.windows])
        assert (np.diff(edges, axis=0) >= 0).all() and edges[-1, 1] == side
        assert side < resolution or filters.open_row_count <= 2
        assert all(0 <= first <= side - filters.tap_count for first, _ in filters.segments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pixel_format", "optimisation"),
    [("rgb", "-O2"), ("rgb", "-O0"), ("rgb565_be", "-Os"), ("yuv422", "-O2"), ("bayer_rggb", "-O3"), ("grey", "-O2")],
)
def test_cortex_m_resize_equals_training_pixels(tmp_path, pixel_format, optimisation):
    sensor = Sensor(size=(330, 120), format=pixel_format)
    framing = Framing(fit="pad", roi=[4 if sensor.mosaic else 3, 2, 322, 110])
    frames = make_frames(*sensor.size)
    program = build_for_cortex_m(render_resize_sources(sensor, 24, framing), tmp_path, optimisation)
    output = run_on_cortex_m(program, b"".join(simulate_sensor_rows(frame, sensor).tobytes() for frame in frames))
    expected = read_training_pixels(tmp_path, frames, sensor, 24, framing)
    assert (parse_resized_frames(output, len(frames), 24) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize("resolution", FIRST_RELEASE_INSTRUCTIONS)
def test_cortex_m_instruction_count_is_halved_and_predicted(tmp_path, resolution):
    sensor = Sensor(size=320)
    streamed, buffered = count_resize_instructions(tmp_path, sensor, resolution)
    assert max(streamed, buffered) < FIRST_RELEASE_INSTRUCTIONS[resolution] / 2
    assert estimate_resize_cost(sensor, resolution).instructions == pytest.approx(streamed, rel=0.1)
