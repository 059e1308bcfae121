import datetime

import av
import numpy as np
import openpyxl
import pytest

from nas.data.frames import Frames
from nas.data.load import DataOptions, load_frames, read_frames
from nas.data.pixels import inspect_images, stream_pixels
from nas.data.sampling import sample_unlabelled_frames
from nas.errors import UserError
from tests.helpers.layouts import write_manifest
from tests.helpers.videos import generate_texture, read_with_pyav, write_video

ENCODINGS = {
    "plain.mp4": {},
    "open.mp4": {"bf": "3", "x264-params": "open-gop=1:b-adapt=0"},
    "trimmed.mp4": {"ticks": range(-3, 57)},
    "h264.avi": {"bf": "2", "x264-params": "b-adapt=0"},
    "mpeg4.AVI": {"codec": "mpeg4", "bf": "2"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "gaps.avi": {"codec": "mjpeg", "ticks": range(0, 180, 3)},
    "one.mpg": {"codec": "mpeg1video", "rate": 25},
    "two.mpeg": {"codec": "mpeg2video", "rate": 25, "bf": "2"},
    "a #1.mkv": {},
    "refresh.mp4": {"bf": "0", "x264-params": "intra-refresh=1:keyint=6"},
    "slow_refresh.mkv": {"bf": "2", "x264-params": "intra-refresh=1:keyint=3"},
}


def read_pixels(frames: Frames):
    return np.concatenate([batch[64] for batch in stream_pixels(frames, [64])])


def write_video_manifest(directory, text):
    """Write `text`, in which " / " separates rows, and return its path."""
    path = directory / "rows.csv"
    path.write_text(text.replace(" / ", "\n"))
    return path


def read_manifest(directory, text, **options) -> Frames:
    return read_frames([write_video_manifest(directory, text)], DataOptions(**options))


def sample_unlabelled_paths(paths, frames: Frames):
    return set(sample_unlabelled_frames(paths, frames, frames.split("train"), max_frames=500, seed=0).table["path"])


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    """Videos of 60 frames: a.mp4 to d.mp4 last 30 seconds, and long.mp4 two hours."""
    directory = tmp_path_factory.mktemp("videos")
    for name in "abcd":
        write_video(directory / f"{name}.mp4")
    write_video(directory / "long.mp4", 60, ticks=range(0, 60 * 240, 240))
    return directory


@pytest.fixture(scope="module")
def labelled_frames(video_directory) -> Frames:
    text = (
        "path,start,end,organ,anomaly,findings / a.mp4,1,10,stomach,0, / a.mp4,10,,small bowel,0, / "
        "a.mp4,9,11,,1,ulcer / a.mp4,10.5,12,,1,blood"
    )
    return read_manifest(video_directory, text, tasks=("findings",))


@pytest.fixture(scope="module", params=ENCODINGS)
def encoded_video(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("encoded") / request.param, **ENCODINGS[request.param])


def test_random_access_matches_sequential_decoding(encoded_video):
    expected = read_with_pyav(encoded_video)
    frames = read_frames([encoded_video])
    assert len(frames) == len(expected)
    rng = np.random.default_rng(0)
    indices = np.arange(len(frames))
    for rows in (indices, indices[::-1], rng.choice(indices, 40), np.sort(rng.choice(indices, 4)), indices[[0, -1]]):
        np.testing.assert_array_equal(read_pixels(frames.take(rows)), expected[rows])


def test_frame_times_match_timestamps(encoded_video):
    options = ENCODINGS[encoded_video.name]
    interval_s = np.diff(options.get("ticks", [0, 1]))[0] / options.get("rate", 2)
    frames = read_frames([encoded_video])
    assert frames.ordered
    np.testing.assert_allclose(frames.table["time_s"], interval_s * np.arange(len(frames)), atol=1e-3)


def test_rows_label_half_open_intervals(labelled_frames: Frames, video_directory):
    assert labelled_frames.table["frame"].tolist() == list(range(2, 60))
    assert labelled_frames.labels("organ").tolist() == [0] * 18 + [1] * 40
    np.testing.assert_array_equal(read_pixels(labelled_frames), read_with_pyav(video_directory / "a.mp4")[2:])


@pytest.mark.parametrize(
    ("task", "start", "end"), [("anomaly", 18, 24), ("findings:ulcer", 18, 22), ("findings:blood", 21, 24)]
)
def test_lesion_rows_overlay_organ_rows(labelled_frames: Frames, task, start, end):
    assert labelled_frames.labels(task).tolist() == [int(start <= index < end) for index in range(2, 60)]


def test_uncovered_frames_are_reported(labelled_frames: Frames):
    [warning] = [warning for warning in labelled_frames.warnings if warning.code == "uncovered_frames"]
    assert " 2 " in warning.text


def test_variable_frame_rate(tmp_path):
    write_video(tmp_path / "a.mp4", 6, ticks=[0, 1, 2, 10, 20, 21])
    frames = read_manifest(tmp_path, "path,start,end,label / a.mp4,0,5,x / a.mp4,5,,y")
    assert frames.labels("label").tolist() == [0, 0, 0, 1, 1, 1]
    assert frames.table["duration_s"].tolist()[:5] == [0.5, 0.5, 4, 5, 0.5]


@pytest.mark.parametrize(
    "time",
    ["3720", "3720.0", '"3720,0"', "3720 s", "1:02:00", "01:02:00.000", "1:02:00 AM", "62:00", "0 days 01:02:00"],
)
def test_csv_time_formats(video_directory, time):
    frames = read_manifest(video_directory, f"path,start,end / long.mp4,12:00:00 AM,{time}")
    assert frames.table["frame"].tolist() == list(range(31))


@pytest.mark.parametrize("time", [datetime.time(1, 2), datetime.timedelta(minutes=62), 3720])
def test_workbook_time_types(video_directory, time):
    workbook = openpyxl.Workbook()
    for row in (["Path", "Start", "End"], ["long.mp4", datetime.time(0), time]):
        workbook.active.append(row)
    workbook.save(video_directory / "rows.xlsx")
    assert len(read_frames([video_directory / "rows.xlsx"])) == 31


@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        ("a.mp4,0,10,stomach, / a.mp4,9,20,colon,", "rows 2 and 3 .*a.mp4.*organ.*'stomach'"),
        ("a.mp4,0,10,,0 / a.mp4,0,10,,1", "rows 2 and 3"),
        ("a.mp4,0,10,,0 / a.mp4,9,12,,1", "rows 2 and 3"),
        ("a.mp4,0,10,,1 / a.mp4,4,5,,0", "rows 2 and 3"),
        ("a.mp4,0,5,, / a.mp4,5,5,,", "row 3: end is '5'.*start"),
        ("a.mp4,0,60,,", "row 2: end is '60'.*start_frame"),
        ("a.mp4,0,,,0 / a.mp4,5,,,1", "row 3: end is empty.*5.0 s to 30.0 s.*`time`"),
        ("a.mp4,,5,,1", "row 2: start is empty"),
        ("a.mp4,0,5,,0 / b.mp4,,,,1", "row 3: start is empty"),
        ("a.mp4,0,45,,", "row 2: end is '45'.*a.mp4.*30.0 s"),
        ("a.mp4,14:30:00,,,", "row 2: start is '14:30:00'.*a.mp4"),
        ("a.mp4,1.1,1.2,,", "row 2: start is '1.1'.*frame"),
        ("a.mp4,-1,2,,", "row 2: start is '-1'"),
        ("a.mp4,0,0:00:75,,", "row 2: end is '0:00:75'"),
        ("long.mp4,0:00,1:30,,", "row 2: end is '1:30'.*h:mm or m:ss"),
        ("long.mp4,0:45,2:30,,", "row 2: start is '0:45'.*h:mm or m:ss"),
        ("long.mp4,15:30.5,,,", "row 2: start is '15:30.5'.*hours"),
        ("a.mp4,0,5,, / a.png,,,,", "row 3: path is 'a.png'.*video"),
        ("absent.mp4,0,5,,", "absent.mp4: cannot read this video"),
    ],
)
def test_invalid_row_is_named(video_directory, rows, pattern):
    with pytest.raises(UserError, match=pattern):
        read_manifest(video_directory, f"path,start,end,organ,anomaly / {rows}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,start_frame,end_frame,anomaly / a.mp4,0,,0 / a.mp4,3,6,1", [3, 4, 5]),
        ("path,start,end,time,anomaly / a.mp4,,,,0 / a.mp4,,,1.4,1 / a.mp4,,,0:00:05,1", [2, 10]),
        ("path,frame,anomaly / a.mp4,,0 / a.mp4,0,1 / a.mp4,59,1", [0, 59]),
        ("path,start,end,anomaly / a.mp4,0,,0 / a.mp4,29,end,1", [58, 59]),
        ("path,start,end,anomaly / a.mp4,,1,1 / a.mp4,1,29,0 / a.mp4,29,,1", [0, 1, 58, 59]),
    ],
)
def test_rows_select_frames(video_directory, text, expected):
    labels = read_manifest(video_directory, text).labels("anomaly")
    assert labels.tolist() == [int(index in expected) for index in range(60)]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("path,onset,offset / a.mp4,1,2", "'onset'.*--column NAME=onset.*\n.*'offset'"),
        ("path,first_frame / a.mp4,1", "start_frame"),
        ("path,zeit / a.mp4,0:00:05", "'zeit'"),
        ("path,start_frame,end_frame / a.mp4,0,61", "row 2: end_frame is '61'.*60 frames"),
        ("path,start_frame,end_frame / a.mp4,4,4", "exclusive"),
        ("path,start,end,time / a.mp4,1,2,1", "row 2: time is '1'.*another column"),
        ("path,time / a.mp4,30", "row 2: time is '30'"),
        ("path,time / long.mp4,1:30", "h:mm or m:ss"),
    ],
)
def test_ambiguous_selection_is_rejected(video_directory, text, pattern):
    with pytest.raises(UserError, match=pattern):
        read_manifest(video_directory, text)


def test_time_columns_can_be_mapped(video_directory):
    headers = {"start": "onset", "end": "offset"}
    frames = read_manifest(video_directory, "path,onset,offset / a.mp4,1,2", column_headers=headers)
    assert frames.table["frame"].tolist() == [2, 3]


def test_workbook_time_without_seconds_is_ambiguous(video_directory):
    workbook = openpyxl.Workbook()
    for row in (["path", "start", "end"], ["long.mp4", 0, datetime.time(1, 30)]):
        workbook.active.append(row)
    workbook.active["C2"].number_format = "h:mm"
    workbook.save(video_directory / "rows.xlsx")
    with pytest.raises(UserError, match=r"end is '1:30'.*h:mm or m:ss"):
        read_frames([video_directory / "rows.xlsx"])


def remux_video(source, destination, edit_packets):
    """Copy the video `source`, with the packets that `edit_packets` returns for the list of its own."""
    with av.open(source) as reader, av.open(destination, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in edit_packets([packet for packet in reader.demux() if packet.size]):
            packet.stream = stream
            writer.mux(packet)
    return destination


def test_repeated_timestamp_keeps_the_clock(tmp_path):
    def repeat_timestamp(packets):
        packets[2].pts = packets[2].dts = packets[1].pts
        return packets

    source = write_video(tmp_path / "source.mkv", 6, ticks=[0, 1, 2, 10, 20, 21], bf="0")
    frames = read_frames([remux_video(source, tmp_path / "a.mkv", repeat_timestamp)])
    np.testing.assert_allclose(frames.table["time_s"], [0, 0.5, 0.5, 5, 10, 10.5], atol=1e-4)
    np.testing.assert_array_equal(read_pixels(frames), read_with_pyav(source))


@pytest.mark.parametrize(("name", "b_frames"), [("a.avi", "0"), ("a.mp4", "0"), ("a.avi", "2"), ("a.mp4", "2")])
def test_not_coded_frame_shifts_no_other(tmp_path, name, b_frames):
    def replace_frames(packets):
        for index in (3, 11) if b_frames == "2" else (5, 11):  # frames that no other refers to
            payload = bytes(packets[index])
            # After the start code come the frame type, the seconds in unary, and a 5-bit time between two markers.
            bits = "".join(f"{byte:08b}" for byte in payload[4:8])
            header = bits[: bits.index("0", 2) + 8] + "00"
            packet = av.Packet(payload[:4] + int(header.ljust(16, "1"), 2).to_bytes(2))
            packet.pts, packet.dts, packet.time_base = packets[index].pts, packets[index].dts, packets[index].time_base
            packets[index] = packet
        return packets

    source = write_video(tmp_path / f"source_{name}", 90, codec="mpeg4", rate=25, bf=b_frames)
    expected = read_with_pyav(source)
    path = remux_video(source, tmp_path / name, replace_frames)
    assert len(read_with_pyav(path)) == 88
    actual = read_pixels(read_frames([path]))
    (changed,) = np.nonzero((actual != expected).any(axis=(1, 2, 3)))
    assert len(changed) == 2
    np.testing.assert_array_equal(actual[changed], expected[changed - 1])


def test_truncation_is_told_from_longer_audio(tmp_path):
    path = tmp_path / "a.mkv"
    with av.open(path, "w") as file:
        video = file.add_stream("mjpeg", 10, height=64, width=64, pix_fmt="yuvj420p")
        audio = file.add_stream("pcm_s16le", 8000, layout="mono")
        for index in range(40):
            if index < 30:
                file.mux(video.encode(av.VideoFrame.from_image(generate_texture(index))))
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 8000, 800 * index
            file.mux(audio.encode(samples))
    assert len(read_frames([path])) == 30
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match="truncated"):
        read_frames([path])


def test_videos_of_one_study_are_concatenated(video_directory):
    frames = read_manifest(video_directory, "path,study,label / b.mp4,1,x / a.mp4,1,y / c.mp4,2,x")
    assert frames.table["frame"].tolist() == [*range(120), *range(60)]
    assert frames.labels("label").tolist() == [1] * 60 + [0] * 120


def test_each_video_is_a_study_by_default(video_directory):
    frames = read_manifest(video_directory, "path,patient,label / b.mp4,1,x / a.mp4,1,y / c.mp4,2,x")
    assert frames.table["study"].nunique() == 3
    assert frames.table["patient"].nunique() == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"container": {"movflags": "faststart"}}), ("a.avi", {"codec": "mjpeg"}), ("a.mkv", {})],
)
@pytest.mark.parametrize("remaining_fraction", [0, 0.4, 0.7])
def test_truncated_video_is_named(tmp_path, name, options, remaining_fraction):
    path = write_video(tmp_path / name, **options)
    content = path.read_bytes()
    path.write_bytes(content[: int(remaining_fraction * len(content))])
    with pytest.raises(UserError, match=f"{name}: cannot read this video"):
        read_frames([path])


def test_damaged_video_is_listed_once(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1500] = bytes(1500)
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged") as error:
        inspect_images(read_frames([path]))
    assert str(error.value).count("a.mp4") == 1


def test_playlist_with_video_suffix_is_rejected(video_directory):
    (video_directory / "list.avi").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(UserError, match="cannot read this video"):
        read_frames([video_directory / "list.avi"])


def test_videos_and_images_load_together(video_directory, tmp_path):
    rows = [f"{name}.mp4,0,,0 / {name}.mp4,5,9,1" for name in "abc"]
    video_manifest = write_video_manifest(video_directory, " / ".join(["path,start,end,anomaly", *rows]))
    frames = load_frames([write_manifest(tmp_path), video_manifest])
    assert frames.table["duration_s"].notna().sum() == 180
    assert len(frames) == 180 + 192


def test_unlabelled_sample_excludes_reencoded_held_out_video(video_directory, tmp_path):
    splits = {"a": "train", "b": "val", "c": "test"}
    rows = [f"{name}.mp4,0,,0,{split} / {name}.mp4,5,9,1," for name, split in splits.items()]
    frames = load_frames([write_video_manifest(video_directory, " / ".join(["path,start,end,anomaly,split", *rows]))])
    write_video(tmp_path / "export.avi", list(read_with_pyav(video_directory / "c.mp4")), codec="mjpeg")
    paths = [tmp_path / "export.avi", video_directory / "b.mp4", video_directory / "d.mp4"]
    assert sample_unlabelled_paths(paths, frames) == {f"{video_directory}/d.mp4#{index}" for index in range(60)}


def test_unlabelled_sample_matches_patients_by_directory_not_suffix(tmp_path):
    rows = ["path,start,end,anomaly,split"]
    for patient, split in (("3", "train"), ("4", "val"), ("P07", "test")):
        pixels = [np.array(generate_texture(ord(split[1]) + index * 200)) for index in range(8)]
        write_video(tmp_path / f"set/{patient}/video.mp4", pixels)
        rows += [f"{patient}/video.mp4,0,,0,{split}", f"{patient}/video.mp4,1,2,1,"]
    frames = load_frames([write_video_manifest(tmp_path / "set", " / ".join(rows))])
    paths = [write_video(tmp_path / name, 5) for name in ("new/p7/later.mp4", "new/p9/video.mp4", "new/other.mp4")]
    for inputs in (paths, [tmp_path / "new"]):
        sampled_files = {path.partition("#")[0] for path in sample_unlabelled_paths(inputs, frames)}
        assert sampled_files == set(map(str, paths[1:]))
