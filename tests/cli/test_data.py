import json
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from nas.cli.data import _print_counts
from nas.cli.main import main
from nas.sensor import Sensor
from tests.helpers import layouts
from tests.helpers.sensors import simulate_sensor_rows


def invoke_data(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)])


def test_json_has_split_counts(tmp_path):
    root = layouts.write_galar(tmp_path / "galar")
    result = invoke_data(root, "--json", "--anomaly", "ulcer,polyp")
    test = json.loads(result.stdout)["splits"]["test"]
    assert (test["frames"], test["study_ids"], test["devices"]) == (48, ["61", "62"], {"pillcam": 48})
    assert test["tasks"]["anomaly"] == {"normal": 40, "anomaly": 8}
    assert test["tasks"]["organ"]["small intestine"] == 18


def test_contact_sheet_has_row_per_class(tmp_path):
    invoke_data(layouts.write_galar(tmp_path / "galar"), "--sheet", tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.height == 7 * 98


def test_next_command_repeats_options(tmp_path):
    result = invoke_data(layouts.write_galar(tmp_path), "--anomaly", "ulcer", "--original-labels")
    assert result.stdout.endswith(f"--data {tmp_path} --anomaly ulcer --original-labels\n")


def test_bad_images_are_listed(tmp_path):
    manifest = layouts.write_manifest(tmp_path, studies=3)
    shutil.rmtree(tmp_path / "p2")
    result = invoke_data(manifest, "--bad-images", tmp_path / "bad.csv")
    assert "24 images cannot be read" in result.stdout and "p2/0.png: missing" in result.stdout
    assert len(pd.read_csv(tmp_path / "bad.csv")) == 24


def test_class_names_are_not_read_as_markup(tmp_path):
    (tmp_path / "m.csv").write_text("path,label\na.png,[/red]\nb.png,:smile:\n")
    result = invoke_data(tmp_path / "m.csv")
    assert result.exit_code == 2
    assert all(text in result.stdout for text in ("no images were found", "[/red]", ":smile:", "cannot use this"))


@pytest.mark.parametrize("arguments", [(), ("--json",)])
def test_manifest_without_readable_images_exits_2(tmp_path, arguments):
    manifest = layouts.write_manifest(tmp_path / "set", studies=3)
    assert invoke_data(manifest, *arguments).exit_code == 0
    result = invoke_data(manifest.rename(tmp_path / "moved.csv"), *arguments)
    assert result.exit_code == 2 and "no image can be read" in result.stderr


def test_next_command_repeats_column_options(tmp_path):
    manifest = layouts.write_manifest(tmp_path, studies=4)
    pd.read_csv(manifest).rename(columns={"study": "Record ID"}).assign(site_id=1).to_csv(manifest, index=False)
    assert invoke_data(manifest).exit_code == 2
    result = invoke_data(manifest, "--column", "study=Record ID", "--ignore-column", "site_id")
    assert result.stdout.endswith(" --column study=record_id --ignore-column site_id\n")


def test_missing_path_exits_2(tmp_path):
    result = invoke_data(tmp_path / "nowhere")
    assert result.exit_code == 2 and "no such file or directory" in result.stderr


def test_next_command_keeps_class_order(tmp_path):
    manifest = layouts.write_manifest(tmp_path, studies=4)
    table = pd.read_csv(manifest)
    table["phase"] = np.where(table.pop("organ") == "colon", "late", "early")
    table.to_csv(manifest, index=False)
    assert invoke_data(manifest, "--ordered", "phase=early,late").stdout.endswith(" --ordered phase=early,late\n")


@pytest.mark.parametrize(("pixel_format", "bits"), [("bayer_grbg", 10), ("rgb565", 16)])
def test_raw_and_simulated_sensor_frames_match(tmp_path, pixel_format, bits):
    sensor = Sensor(size=48, format=pixel_format, bits=bits)
    budget = tmp_path / "budget.yaml"
    budget.write_text(f"sensor: {{size: 48x48, format: {pixel_format}, bits: {bits}}}")
    colour, raw = (layouts.write_manifest(tmp_path / name, studies=4) for name in ("colour", "raw"))
    for path in tmp_path.glob("colour/*/*.png"):
        words = simulate_sensor_rows(np.asarray(Image.open(path).convert("RGB")), sensor) & (1 << bits) - 1
        Image.fromarray(words).save(raw.parent / path.relative_to(colour.parent))

    outputs = [
        invoke_data(data, "--budget", budget, "--sheet", data.with_name("sheet.png")).stdout for data in (colour, raw)
    ]
    assert "native output" in outputs[1]
    assert outputs[1].endswith(f"Next: nas search --budget {budget} --data {raw}\n")
    simulated, native = (np.asarray(Image.open(data.with_name("sheet.png"))) for data in (colour, raw))
    assert np.array_equal(native, simulated) and np.ptp(native, axis=2).any()


def test_task_title_is_printed_when_first_class_is_absent(tmp_path, capsys):
    summary = json.loads(invoke_data(layouts.write_galar(tmp_path / "galar"), "--json").stdout)
    for split in summary["splits"].values():
        split["tasks"]["organ"]["mouth"] = 0
    _print_counts(summary)
    assert ["organ", "esophagus"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
