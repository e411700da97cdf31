// The interface between the drivers (drivers.cpp) and the hot loops (the other sources here).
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

struct Mixing {
    const float *colours, *features, *matrix;  // [count, 3], [count, feature_count], [4 + feature_count, 3]
    int64_t count;
    int feature_count;
};

struct MixingGrads {
    const float* mixed;
    float *colours, *features, *matrix;  // each may be null
};

constexpr int mixing_chunk = 256;  // rows

#define DECLARE_KERNELS(path)                                                                 \
    namespace path {                                                                          \
    /* Updates the chunk of numbers from `begin`. */                                          \
    void adam_update(const Adam&, int64_t begin);                                             \
    /* Returns one patch's share of the loss, and writes its gradient. */                     \
    double patch_loss(const Loss&, int left, int top);                                        \
    /* Both take `count` pixels. */                                                           \
    void cover_forward(const float* rgb, const float* alpha, const uint8_t* behind,           \
                       float* covered, int64_t count);                                        \
    void cover_backward(const float* grad, const uint8_t* behind, float* alpha_grad,          \
                        int64_t count);                                                       \
    /* Both take the chunk of rows from `begin`. */                                           \
    void mix_forward(const Mixing&, int64_t begin, float* mixed);                             \
    void mix_backward(const Mixing&, int64_t begin, const MixingGrads&, float* matrix_share); \
    }
DECLARE_KERNELS(portable)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)
#undef DECLARE_KERNELS

}  // namespace chroma3d::training
