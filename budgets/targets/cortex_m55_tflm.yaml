# Written by benchmarks/targets.py. docs/budgets.md explains the keys.
name: cortex_m55_tflm
board: Cortex-M55 with Helium (250 MHz)
runtime: TFLite Micro with CMSIS-NN
clock_mhz: 250.0
helium: true
rounding: single
sram_kib: 2048.0
flash_kib: 4096.0
runtime_sram_kib: 2.7
runtime_flash_kib: 131.0
power_mw: 36.2
power_measured: false
evidence:
  kind: emulator
  clock_mhz: 250.0
  models: 0
  checked: []
  notes: ['No whole model was timed. The clock and the memory are examples: name this target as a `base`, and set your chip''s.']
  sources: ['instructions: tflite-micro 90b983c, CMSIS-NN 4ab83cc, GCC 12.2 -O2, Cortex-M55 build, counted by QEMU 7.2', 'cycles of four single
      kernels: Apollo510 EVB, github.com/AmbiqAI/ns-cmsis-nn at 7f71faa', 'power, assumed by the clock: NUCLEO-U575ZI-Q, github.com/mlcommons/tiny_results_v1.3
      at cd605ea', 'the runtime''s flash and SRAM: NUCLEO-L4R5ZI, github.com/AminHasanpour/EdgeMark at 0d27198']
instructions:
  pointwise: {calls: 516.9, macs: 0.1707, outputs: 14.37, tails: 0.1573, lone: 0.2093}
  dense: {calls: 491.0, macs: 0.3111, outputs: 27.24, tails: 0.1962}
  conv: {calls: 623.6, macs: 0.04065, outputs: 12.48, columns: 0.1393, taps: 33.55, vectors: 2.148, tails: 0.4276}
  depthwise_3x3: {calls: 1822.0, outputs: 18.61, pixels: 208.6}
  depthwise: {calls: 3169.0, macs: 1.253, outputs: 8.651, taps: 11.65}
  depthwise_generic: {macs: 6.032}
  fully_connected: {calls: 681.4, macs: 0.5678, outputs: 17.57}
  add: {calls: 752.4, outputs: 13.75}
  mul: {calls: 10600.0, outputs: 47.26, pixels: 36.6}
  hard_swish: {outputs: 98.48}
  logistic: {outputs: 380.4}
  softmax: {calls: 339.3, outputs: 483.7}
  average_pool: {calls: 447.3, inputs: 1.443, outputs: 13.15}
  max_pool: {inputs: 1.27, taps: 25.62}
  mean: {calls: 1115.0, inputs: 157.1, outputs: 41.66}
  pad: {calls: 354.6, outputs: 0.1626, rows: 39.37}
  reshape: {calls: 183.5, outputs: 0.5393}
ns_per_instruction: 4.236
factors: {}
