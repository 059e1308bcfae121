import logging
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nas.cli.main import COMMANDS, main
from nas.settings import to_yaml
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_verbose_option(name):
    assert "--verbose" in CliRunner().invoke(main, [name, "--help"]).output


def test_traceback_is_logged_only_with_verbose(tmp_path):
    arguments = ["report", str(tmp_path / "missing")]
    assert "Traceback" in CliRunner().invoke(main, [*arguments, "--verbose"]).stderr
    assert "Traceback" not in CliRunner().invoke(main, arguments).stderr


def test_verbose_restores_logger(tmp_path):
    CliRunner().invoke(main, ["report", str(tmp_path / "missing"), "--verbose"])
    logger = logging.getLogger("nas")
    assert (logger.level, logger.handlers) == (logging.NOTSET, [])


def test_redirected_output_survives_cp1252(tmp_path):
    architecture = tmp_path / "网络.yaml"
    architecture.write_text(to_yaml(MINIMAL_ARCHITECTURE))
    command = [sys.executable, "-m", "nas", "profile", architecture]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "\\u7f51" in result.stdout.decode("cp1252")
