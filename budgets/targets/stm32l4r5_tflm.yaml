# Written by benchmarks/targets.py. docs/budgets.md explains the keys.
name: stm32l4r5_tflm
board: STM32L4R5 (Cortex-M4)
runtime: TFLite Micro with CMSIS-NN
clock_mhz: 120.0
helium: false
rounding: single
sram_kib: 640.0
flash_kib: 2048.0
runtime_sram_kib: 2.7
runtime_flash_kib: 131.0
power_mw: 40.5
power_measured: true
evidence:
  kind: silicon
  clock_mhz: 120.0
  models: 6
  mean_error: 0.036
  max_error: 0.115
  checked: [pointwise, conv, depthwise_3x3, add, mean]
  notes: [The source of the timings does not state the clock; the chip runs at up to 120 MHz.]
  sources: ['instructions: tflite-micro 90b983c, CMSIS-NN 4ab83cc, GCC 12.2 -O2, Cortex-M4 build, counted by QEMU 7.2', 'speed: NUCLEO-L4R5ZI,
      github.com/AminHasanpour/EdgeMark at 0d27198', 'power: Nucleo-L4R5ZI, github.com/mlcommons/tiny_results_v0.5 at 7de1e28', 'the runtime''s
      flash and SRAM: NUCLEO-L4R5ZI, github.com/AminHasanpour/EdgeMark at 0d27198']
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
ns_per_instruction: 14.16
factors: {}
