# Derived from the nearest measured core, another Cortex-M33. docs/budgets.md explains the keys.
base: stm32u575_tflm
board: RP2350 on a Pico 2 (one Cortex-M33, 150 MHz)
clock_mhz: 150
sram_kib: 520
flash_kib: 4096
evidence:
  notes:
    - Cycles and their error are from an RA6M4, another Cortex-M33. Power is an STM32U575's, scaled by the clock.
    - The flash is external, and its cache misses are not modelled. Copy the model to SRAM, or calibrate.
  sources:
    - "speed, power and the runtime's size: stm32u575_tflm"
    - "clock and memory: docs.zephyrproject.org/4.1.0/boards/raspberrypi/rpi_pico2"
