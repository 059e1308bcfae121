# Derived from the nearest measured NPU, another Ethos-U55. It needs Vela. docs/budgets.md explains the keys.
base: ethos_u55_128
board: Alif Ensemble E7, high-performance core (Ethos-U55 with 256 MACs, and a Cortex-M55, 400 MHz)
clock_mhz: 400
npu: {accelerator: ethos-u55-256}
sram_kib: 4096    # SRAM0
flash_kib: 5632   # MRAM, which all cores share
evidence:
  notes:
    - Cycles are Vela's, corrected by a factor from an RA8P1. Power is an STM32U575's, scaled by the clock.
    - Memory timings are Arm's reference ones. With Alif's own, Vela predicts about half the cycles, so calibrate.
  sources:
    - "Vela's factor and error, power and the runtime's size: ethos_u55_128"
    - "clock and NPU: github.com/alifsemi/sdk-alif, doc/appnotes/source/ethos_u55.rst"
    - "memory: github.com/alifsemi/zephyr_alif at 738f6e8"
    - "Alif's memory timings: github.com/alifsemi/alif_ml-embedded-evaluation-kit at 3143498"
