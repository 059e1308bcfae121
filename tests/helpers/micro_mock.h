// No registry ships TFLite Micro's headers. This declares the calls that an export makes, with their signatures,
// and forwards each to a hook, which the test connects to the real interpreter.
#pragma once
#include <stddef.h>
#include <stdint.h>

extern "C" {
struct Hooks {
    void (*add)(const char *op);
    int (*allocate)(const void *model, uint8_t *arena, size_t bytes);
    int8_t *(*tensor)(int output);  // -1: the input
    int (*invoke)();
};
extern Hooks hooks;
}

void MicroPrintf(const char *format, ...) __attribute__((format(printf, 1, 2)));

namespace tflite {
struct Model;
inline const Model *GetModel(const void *bytes) { return static_cast<const Model *>(bytes); }
inline void InitializeTarget() {}
}  // namespace tflite

#ifdef NESTED  // newer releases
namespace tflite::micro {
#endif
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor {
    union {
        int8_t *int8;
    } data;
};
#ifndef NESTED
namespace tflite {
#endif

class MicroOpResolver {};

template <unsigned int capacity>
class MicroMutableOpResolver : public MicroOpResolver {
   public:
    TfLiteStatus AddAdd() { return add("ADD"); }
    TfLiteStatus AddAveragePool2D() { return add("AVERAGE_POOL_2D"); }
    TfLiteStatus AddConv2D() { return add("CONV_2D"); }
    TfLiteStatus AddDepthwiseConv2D() { return add("DEPTHWISE_CONV_2D"); }
    TfLiteStatus AddEthosU() { return add("CUSTOM ethos-u"); }
    const void *FindOp(const char *) const {
#ifdef NO_ETHOS_U  // AddEthosU() succeeds even so
        return nullptr;
#else
        return this;
#endif
    }
    TfLiteStatus AddHardSwish() { return add("HARD_SWISH"); }
    TfLiteStatus AddMul() { return add("MUL"); }
    TfLiteStatus AddReshape() { return add("RESHAPE"); }

   private:
    TfLiteStatus add(const char *op) {
        hooks.add(op);
        return ++count_ <= capacity ? kTfLiteOk : kTfLiteError;
    }
    unsigned int count_ = 0;
};

class MicroInterpreter {
   public:
    MicroInterpreter(const Model *model, const MicroOpResolver &, uint8_t *arena, size_t bytes)
        : model_(model), arena_(arena), bytes_(bytes) {}
    TfLiteStatus AllocateTensors() { return TfLiteStatus(hooks.allocate(model_, arena_, bytes_)); }
    TfLiteStatus Invoke() { return TfLiteStatus(hooks.invoke()); }
    size_t arena_used_bytes() const { return bytes_ - 16; }
    TfLiteTensor *input(size_t) { return tensor(-1); }
    TfLiteTensor *output(size_t index) { return tensor(int(index)); }

   private:
    TfLiteTensor *tensor(int output) {
        tensor_.data.int8 = hooks.tensor(output);
        return &tensor_;
    }
    const Model *model_;
    uint8_t *arena_;
    size_t bytes_;
    TfLiteTensor tensor_ = {};
};

}  // namespace
