// Times the probe models on a Cortex-M3 or later, and prints the rows that `nas calibrate` reads.
//
// Build it with your firmware's TFLite Micro, compiler options, clock, caches and memory placement, and call
//     nas_run_probes(SystemCoreClock);
// once printf output is connected. Paste what it prints into measurements.csv. If there are several batch headers,
// build once for each: -DPROBE_BATCH='"batch2.h"'.

#include <stdint.h>
#include <stdio.h>

#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

#ifndef PROBE_BATCH
#define PROBE_BATCH "batch1.h"
#endif
#ifndef PROBE_ARENA_ATTRIBUTE
#define PROBE_ARENA_ATTRIBUTE  // for example __attribute__((section(".axi_sram")))
#endif

// TFLite Micro's classes are in `tflite` or in `tflite::micro`, depending on the release.
namespace tflite {
namespace micro {}
}  // namespace tflite
using namespace tflite;
using namespace tflite::micro;

namespace {

struct Probe {
  const char *file;
  const unsigned char *model;
};

#include PROBE_BATCH

constexpr int kRunCount = 3;
alignas(16) uint8_t arena[PROBE_ARENA_BYTES] PROBE_ARENA_ATTRIBUTE;

// To use another timer, define PROBE_CYCLES() as a 32-bit count that rises, and pass its rate as `hz`.
// One inference must take under 2^32 counts: 8.9 s at 480 MHz.
#ifdef PROBE_CYCLES
void start_counter() {}
#else
volatile uint32_t &core_register(uintptr_t address) { return *reinterpret_cast<volatile uint32_t *>(address); }
#define PROBE_CYCLES() core_register(0xE0001004)  // DWT_CYCCNT

void start_counter() {
  core_register(0xE000EDFC) = core_register(0xE000EDFC) | 1u << 24;  // DEMCR.TRCENA
  core_register(0xE0001FB0) = 0xC5ACCE55;                            // DWT_LAR: a Cortex-M7 starts locked
  core_register(0xE0001000) = core_register(0xE0001000) | 1u;        // DWT_CTRL.CYCCNTENA
}
#endif

// Returns the minimum cycle count of several runs, which excludes interrupts. On failure, returns 0 and sets `reason`.
uint32_t time_probe(const Probe &probe, const MicroOpResolver &ops, const char **reason) {
  MicroInterpreter interpreter(GetModel(probe.model), ops, arena, sizeof arena);
  *reason = "AllocateTensors failed";
  if (interpreter.AllocateTensors() != kTfLiteOk) return 0;
  uint32_t min_cycles = UINT32_MAX;
  uint32_t noise = 1;
  for (int run = 0; run < kRunCount; ++run) {
    TfLiteTensor *input = interpreter.input(0);  // a run reuses the input's memory, so fill it each time
    for (size_t i = 0; i < input->bytes; ++i) {
      noise = noise * 1664525u + 1013904223u;
      input->data.int8[i] = static_cast<int8_t>(noise >> 24);
    }
    const uint32_t start = PROBE_CYCLES();
    const TfLiteStatus status = interpreter.Invoke();
    const uint32_t cycles = PROBE_CYCLES() - start;
    *reason = "Invoke failed";
    if (status != kTfLiteOk) return 0;
    if (cycles < min_cycles) min_cycles = cycles;
  }
  *reason = "the cycle counter does not run";
  return min_cycles;
}

}  // namespace

// Returns how many probes failed.
extern "C" int nas_run_probes(uint32_t hz) {
  MicroMutableOpResolver<8> ops;
#ifdef PROBE_ETHOS_U  // start the NPU's driver first
  ops.AddEthosU();
#endif
  ops.AddAdd();
  ops.AddAveragePool2D();
  ops.AddConv2D();
  ops.AddDepthwiseConv2D();
  ops.AddHardSwish();
  ops.AddMul();
  ops.AddReshape();
  start_counter();
  int failure_count = 0;
  printf("file,latency_ms\r\n");
  for (const Probe &probe : probes) {
    const char *reason = "the clock rate is 0";
    const uint64_t cycles = hz ? time_probe(probe, ops, &reason) : 0;
    if (cycles == 0) {
      printf("%s,%s\r\n", probe.file, reason);
      ++failure_count;
      continue;
    }
    // In integers, since small C libraries print no floats.
    const unsigned long us = static_cast<unsigned long>((cycles * 1000000u + hz / 2) / hz);
    printf("%s,%lu.%03lu\r\n", probe.file, us / 1000, us % 1000);
  }
  return failure_count;
}
