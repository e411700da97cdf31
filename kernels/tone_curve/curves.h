// A batch of tone curves, as interface.py describes them.
#pragma once

#include <cstdint>

namespace chroma3d::tone_curve {

struct Curves {
    const float* values;         // [count, size]
    const float *knots, *bends;  // [count, knot_count]
    float* results;              // [count, size]
    int64_t count, size, knot_count;
    float black;
};

#define DECLARE_KERNEL(path)   \
    namespace path {           \
    void apply(const Curves&); \
    }
DECLARE_KERNEL(portable)
DECLARE_KERNEL(avx2)
DECLARE_KERNEL(avx512)
#undef DECLARE_KERNEL

}  // namespace chroma3d::tone_curve
