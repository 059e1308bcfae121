import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from markdown_it import MarkdownIt
from PIL import Image

import nas
from nas.cli.main import main
from nas.data.pixels import preprocess_image
from nas.errors import UserError
from nas.export import folder
from nas.export.check import draw_test_frame, run_torch
from nas.export.folder import export
from nas.export.onnx import to_onnx
from nas.inference.onnx import OnnxModel
from nas.model.storage import load_network
from nas.report.card import escape_markdown
from nas.run.folder import Run
from nas.run.records import CountedCost, read_export_manifest
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.interpreter import TfliteModel
from nas.tflite.quantisation import FloatLayer
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE, MINIMAL_ARCHITECTURE, make_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def out(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    export(run.path, out=out)
    return out


@pytest.fixture
def run_copy(run, tmp_path):
    return Run(shutil.copytree(run.path, tmp_path / "run"))


def run_export_command(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def test_export_holds_best_network(run, out):
    assert {path.name for path in out.iterdir()} == {
        *("architecture.yaml", "model.safetensors", "model.onnx", "model.int8.onnx", "model.tflite"),
        *("model.py", "model_torch.safetensors"),
        *("firmware", "README.md", "export.json"),
    }
    manifest = read_export_manifest(out)
    assert (manifest.id, manifest.resolution, manifest.sensor_size) == ("t001", 32, (80, 60))
    assert manifest.operating == run.pick().operating and manifest.cost == run.pick().cost
    assert load_architecture(out / "architecture.yaml") == EVERY_OP_ARCHITECTURE


def test_export_holds_no_local_path(run, out):
    for name in [*read_export_manifest(out).files, "export.json"]:
        content = (out / name).read_bytes()
        assert not any(bytes(path) in content for path in (out, run.path, Path(nas.__file__).parent))


def test_header_arena_equals_budgeted_sram(run, out):
    arena = re.search(r"#define NAS_ARENA_BYTES (\d+)", (out / "firmware/nas_model.h").read_text())[1]
    assert int(arena) + 1024 == run.pick().cost.sram_kib * 1024
    assert f"arena of {int(arena):,} bytes" in (out / "README.md").read_text("utf-8")


def test_export_has_target_rounding(out):
    assert read_export_manifest(out).budget.target.rounding == "single"
    assert TfliteModel((out / "model.tflite").read_bytes()).rounding == "single"
    assert '#define NAS_ROUNDING "single"' in (out / "firmware/nas_model.h").read_text()


@pytest.mark.slow
def test_stored_run_exports_with_double_rounding(tmp_path):
    export(Path(__file__).parents[1] / "stored" / "cf8762a", pick="t001", out=tmp_path)
    assert TfliteModel((tmp_path / "model.tflite").read_bytes()).rounding == "double"
    assert '#define NAS_ROUNDING "double"' in (tmp_path / "firmware/nas_model.h").read_text()


def test_card_example_reproduces_torch(out, tmp_path, monkeypatch):
    image = Image.fromarray(draw_test_frame(75, 50))
    image.save(tmp_path / "frame.png")
    shutil.copy(out / "model.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (out / "README.md").read_text("utf-8"), re.S)[1], names := {})
    network = load_network(out / "model.safetensors", lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS))
    expected = run_torch(network.to_float_network(), np.stack([preprocess_image(image, 32)]), quantised=False)
    assert np.hstack(names["logits"]) == pytest.approx(expected, abs=1e-4)


def test_card_has_scores_and_costs(run, out):
    card = (out / "README.md").read_text("utf-8")
    test = run.pick().test
    assert f"{test.score:.3f} ({test.interval.low:.3f}–{test.interval.high:.3f})" in card
    for text in ("not a medical device", "Simulated data", "constant answer", "small intestine | 1,200", "| SRAM |"):
        assert text in card


@pytest.mark.parametrize("name", ["a|b", "<img src=x>", "[x](http://e.org)", "*a* _b_ `c`", "&amp;", "a\\", "a_b"])
def test_card_escapes_markdown(name):
    tokens = MarkdownIt().enable("table").parse(f"| h |\n|---|\n| {escape_markdown(name)} |\n")
    cell = [token for token in tokens if token.type == "inline"][-1]
    assert [(child.type, child.content) for child in cell.children] == [("text", name)]


def test_export_is_deterministic(run, out, tmp_path):
    export(run.path, out=tmp_path)
    assert (tmp_path / "export.json").read_bytes() == (out / "export.json").read_bytes()


def test_command_applies_pick_and_sensor(run, out, tmp_path):
    target = shutil.copytree(out, tmp_path / "my model")
    result = run_export_command(run.path, "--pick", "cheapest", "--sensor", "320x240", "--out", target)
    assert result.exit_code == 0, result.output
    assert "t000" in result.output and "Simulated" in result.output and "Next: nas predict '" in result.output
    assert load_architecture(target / "architecture.yaml") == MINIMAL_ARCHITECTURE
    assert "#define NAS_SENSOR_HEIGHT 240" in (target / "firmware/nas_resize.h").read_text()


def test_export_without_organs_or_test_split(tmp_path):
    run = make_run(tmp_path / "run", tasks=PAPER_TASKS[1:], simulated=False, sensor_size=None)
    front = run.read_front()
    run.write_front(front.model_copy(update={"front": [front.front[0].model_copy(update={"test": None})]}))
    exported = export(run.path, out=tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "not run on test studies" in card and "imulated" not in card and "decoder" not in card
    assert "sensor_size_unknown" in [warning.code for warning in exported.warnings]


def test_float_only_recipe_exports_onnx_and_card(run_copy, tmp_path):
    front = run_copy.read_front()
    float_only = front.front[0].model_copy(update={"architecture": None, "cost": CountedCost(params=5, macs=7)})
    run_copy.write_front(front.model_copy(update={"front": [float_only]}))
    network = load_network(run_copy.weights(float_only.id), lower(MINIMAL_ARCHITECTURE, PAPER_TASKS))
    run_copy.weights(float_only.id).with_suffix(".onnx").write_bytes(to_onnx(network.to_quantised_model(), PAPER_TASKS))
    exported = export(run_copy.path, out=tmp_path / "out")
    assert {path.name for path in exported.paths} == {"model.onnx", "README.md", "export.json"}
    assert not read_export_manifest(tmp_path / "out").int8
    assert "tflite" not in (tmp_path / "out/README.md").read_text("utf-8")
    assert run_export_command(run_copy.path, "--out", tmp_path / "out", "--sensor", "320").exit_code == 2
    run_copy.weights(float_only.id).with_suffix(".onnx").write_bytes(b"half a file")
    assert run_export_command(run_copy.path, "--out", tmp_path / "out").exit_code == 2


def test_radiomics_recipe_declares_feature_input(run_copy, tmp_path):
    front = run_copy.read_front()
    run_copy.write_front(front.model_copy(update={"front": [front.front[0].model_copy(update={"architecture": None})]}))
    network = load_network(run_copy.weights("t000"), lower(MINIMAL_ARCHITECTURE, PAPER_TASKS))
    model = onnx.load_from_string(to_onnx(network.to_quantised_model(), PAPER_TASKS))
    model.graph.input.append(onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["batch", 9]))
    onnx.save(model, run_copy.weights("t000").with_suffix(".onnx"))
    assert export(run_copy.path, out=tmp_path / "out").manifest.features == 9
    assert "9 radiomics features" in (tmp_path / "out/README.md").read_text("utf-8")
    with pytest.raises(UserError, match="9 radiomics features"):
        OnnxModel(model.SerializeToString()).run(np.zeros((1, 32, 32, 3), np.uint8))


@pytest.mark.parametrize(
    ("writer", "quantised", "name"),
    [("to_tflite", None, "model.tflite"), ("to_onnx", None, "model.onnx"), ("to_onnx", True, "model.int8.onnx")],
)
def test_wrong_model_file_fails_check_and_writes_nothing(run, tmp_path, monkeypatch, writer, quantised, name):
    write = getattr(folder, writer)

    def write_with_channels_reversed(deployed, *arguments, **options):
        if options.get("quantised") == quantised:
            weight, bias = deployed.layers["last"]
            deployed = replace(deployed, layers=deployed.layers | {"last": FloatLayer(weight[:, ::-1].copy(), bias)})
        return write(deployed, *arguments, **options)

    monkeypatch.setattr(folder, writer, write_with_channels_reversed)
    result = run_export_command(run.path, "--out", tmp_path / "out")
    assert result.exit_code == 1 and f"{name} against torch" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--pick", "t002"], "no candidate"), (["--sensor", "wide"], "320x240"), (["--sensor", "0x99999"], "8 to 8192")],
)
def test_invalid_options_exit_2(run, tmp_path, arguments, message):
    result = run_export_command(run.path, "--out", tmp_path / "out", *arguments)
    assert result.exit_code == 2 and message in result.output


def test_run_directory_is_rejected_as_output(run_copy):
    assert "other files" in run_export_command(run_copy.path, "--out", run_copy.path).output


def test_missing_or_mismatched_weights_are_rejected(run_copy, tmp_path):
    run_copy.weights("t000").replace(run_copy.weights("t001"))
    assert "another architecture" in run_export_command(run_copy.path, "--out", tmp_path / "out").output
    assert (
        "copy the complete run" in run_export_command(run_copy.path, "--pick", "t000", "--out", tmp_path / "out").output
    )


def test_tflite_signature_names_tasks(out):
    interpreter = Interpreter(model_path=str(out / "model.tflite"))
    outputs = interpreter.get_signature_runner("serving_default")(input=np.zeros((1, 32, 32, 3), np.int8))
    assert {name: logits.shape for name, logits in outputs.items()} == {"organ": (1, 5), "anomaly": (1, 2)}
    assert [output["name"] for output in interpreter.get_output_details()] == ["organ", "anomaly"]
