# Derived from the nearest measured core, another Cortex-M33. docs/budgets.md explains the keys.
base: stm32u575_tflm
board: nRF54L15 (Cortex-M33, 128 MHz)
clock_mhz: 128
sram_kib: 256
flash_kib: 1524
evidence:
  notes:
    - Cycles and their error are from an RA6M4, another Cortex-M33. Power is an STM32U575's, scaled by the clock.
    - Zephyr 4.5's TFLite Micro rounds twice. For it, derive a target from this one and set `rounding` to `double`.
  sources:
    - "speed, power and the runtime's size: stm32u575_tflm"
    - "clock and memory: the nRF54L15 datasheet, docs.nordicsemi.com"
