// The interface between the drivers in bindings.h and the hot loops (adam.cpp, loss.cpp).
#pragma once

#include <cstdint>

namespace chroma3d::training {

struct Adam {
    float* parameter;
    const float* gradient;
    float *mean, *variance;
    const bool* visible;  // per row, or null for all
    int64_t size, row_size;
    float mean_rate, variance_rate;  // 1 - beta
    float step_size, eps;            // with both bias corrections folded in
};

constexpr int adam_chunk = 4096;  // numbers

struct Loss {
    const float *rendered, *target;  // [height, width, 3]
    const float* weight;             // [height, width], or null for ones
    float* gradient;                 // of `rendered`, or null
    int width, height;
    float ssim_share;
};

constexpr int loss_patch_width = 128, loss_patch_height = 96;  // pixels

#define DECLARE_KERNELS(path)                                              \
    namespace path {                                                       \
    /* Updates the chunk of numbers from `begin`. */                       \
    void adam_update(const Adam&, int64_t begin);                          \
    /* Returns one patch's share of the loss, and writes its gradient. */ \
    double patch_loss(const Loss&, int left, int top);                     \
    }
DECLARE_KERNELS(portable)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)
#undef DECLARE_KERNELS

}  // namespace chroma3d::training
