"""Published NPU measurements, with Vela's latency estimates for the same files."""

import pandas as pd

from benchmarks.support.harness import get_reference_directory
from nas.cost.target import Npu
from nas.cost.vela import compile_for_npu

ETHOS_U55_128 = Npu(
    accelerator="ethos-u55-128", system_config="Ethos_U55_High_End_Embedded", memory_mode="Shared_Sram", clock_mhz=500
)
# Assumed: its submission states neither the NPU's size nor the memory that held the weights.
RA8P1 = ETHOS_U55_128.model_copy(update={"accelerator": "ethos-u55-256", "memory_mode": "Sram_Only"})


def read_published_results(npu):
    """Return the published rows, with Vela's latency for each row's model on `npu` in the column `vela_ms`."""
    data_directory = get_reference_directory()
    table = pd.read_csv(data_directory / "mcu" / "published_npu.csv")
    paths = [data_directory / "tflite" / f"{model_id}.tflite" for model_id in table.model_id]
    cycle_counts = [sum(compile_for_npu(npu, path.read_bytes()).cycles) for path in paths]
    return table.assign(vela_ms=[cycle_count / npu.clock_mhz / 1e3 for cycle_count in cycle_counts])


def read_ra8p1_results():
    """Return the rows that were measured on the RA8P1's Ethos-U55."""
    return read_published_results(RA8P1).query("npu == 'Ethos-U55'")


def fit_vela_factor(rows):
    """Return the factor that zeroes the mean relative error of `vela_ms` in `rows`, and the leave-one-out errors."""
    ratios = rows.vela_ms / rows.latency_ms
    other_means = (ratios.sum() - ratios) / (len(ratios) - 1)
    return 1 / ratios.mean(), ratios / other_means - 1
