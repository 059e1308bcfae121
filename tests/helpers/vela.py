"""Runs Vela's command line, as an oracle for the in-process compiler."""

import subprocess
import sys
from pathlib import Path

import pandas as pd

U55_128 = ("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram")


def run_vela(path: Path, output_directory: Path, configuration=U55_128) -> tuple[pd.Series, Path]:
    """Compile `path`, and return Vela's summary row and the compiled file's path."""
    accelerator, system_config, memory_mode = configuration
    options = ["--accelerator-config", accelerator, "--system-config", system_config, "--memory-mode", memory_mode]
    arguments = [path, "--config", "Arm/vela.ini", "--output-dir", output_directory, *options]
    subprocess.run([sys.executable, "-m", "ethosu.vela", *arguments], check=True, capture_output=True)
    [summary_path] = output_directory.glob(f"{path.stem}_summary_*.csv")
    return pd.read_csv(summary_path).iloc[0], output_directory / f"{path.stem}_vela.tflite"
