# Written by benchmarks/targets.py. docs/budgets.md explains the keys.
name: stm32h747_cubeai
board: STM32H747 (Cortex-M7, 400 MHz)
runtime: X-CUBE-AI 9.1
clock_mhz: 400.0
helium: false
rounding: double
sram_kib: 512.0
flash_kib: 2048.0
runtime_sram_kib: 0.0
runtime_flash_kib: 33.0
power_mw: 176.5
power_measured: false
evidence:
  kind: silicon
  clock_mhz: 400.0
  models: 10
  mean_error: 0.057
  max_error: 0.222
  checked: [pointwise, conv, depthwise_3x3, depthwise, add, mul, mean]
  notes: ['For internal memory. Larger models, probably run from external memory, were slower than predicted.', SRAM is TFLite Micro's arena.
      This runtime's published RAM was 0.6 to 1.3 times that.]
  sources: ['instructions: tflite-micro 90b983c, CMSIS-NN 4ab83cc, GCC 12.2 -O2, Cortex-M4 build, counted by QEMU 7.2', 'speed: STM32H747I-DISCO,
      github.com/STMicroelectronics/stm32ai-modelzoo at 79cff53', 'power, assumed by the clock: NUCLEO-H7A3ZI-Q, github.com/mlcommons/tiny_results_v1.2
      at cadb362', 'the runtime''s flash and SRAM: STM32H747I-DISCO, github.com/STMicroelectronics/stm32ai-modelzoo at 79cff53']
instructions:
  pointwise: {calls: 2095.0, macs: 1.422, outputs: 40.77, weights: 3.19, tails: 0.3329, lone: 0.4164}
  dense: {calls: 441.3, macs: 4.776, outputs: 80.73, tails: 0.6819}
  conv: {calls: 767.4, macs: 1.387, outputs: 39.81, columns: 3.423, taps: 55.42, vectors: 3.856, tails: 2.304}
  depthwise_3x3: {outputs: 69.99, pixels: 98.86}
  depthwise: {calls: 2106.0, macs: 7.13, outputs: 40.51, taps: 54.3}
  depthwise_generic: {macs: 11.28}
  fully_connected: {calls: 508.7, macs: 1.897, outputs: 47.63}
  add: {calls: 700.0, outputs: 81.23}
  mul: {calls: 988.7, outputs: 49.47, pixels: 28.39}
  hard_swish: {outputs: 97.79}
  logistic: {outputs: 368.9}
  softmax: {calls: 369.9, outputs: 444.8}
  average_pool: {calls: 555.1, inputs: 6.009, outputs: 12.89, taps: 11.41}
  max_pool: {inputs: 8.477, taps: 34.2}
  mean: {calls: 1149.0, inputs: 162.2, outputs: 41.82}
  pad: {calls: 389.4, outputs: 0.5043, rows: 83.34}
  reshape: {calls: 184.2, outputs: 0.5343}
ns_per_instruction: 1.144
factors: {}
