// Short float vectors for sources that are compiled once per CPU path (see cpu_path.h).
//
// Quad holds 4 floats and Oct holds two Quads. With AVX2 an Oct is one register; elsewhere it is a
// pair of NEON or SSE registers. Loads and stores need no alignment.
#pragma once

#include <cstring>

#include "inline.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace chroma3d::simd {
namespace {

#ifdef __AVX2__

struct Quad {
    __m128 v;
};
struct Oct {
    __m256 v;
};

KERNEL_INLINE Quad quad(float a, float b, float c, float d) { return {_mm_setr_ps(a, b, c, d)}; }
KERNEL_INLINE Quad quad(float a) { return {_mm_set1_ps(a)}; }
KERNEL_INLINE void store(float* to, Quad a) { _mm_storeu_ps(to, a.v); }
KERNEL_INLINE Quad operator+(Quad a, Quad b) { return {_mm_add_ps(a.v, b.v)}; }
KERNEL_INLINE Quad operator*(Quad a, Quad b) { return {_mm_mul_ps(a.v, b.v)}; }
KERNEL_INLINE Quad multiply_add(Quad a, Quad b, Quad c) { return {_mm_fmadd_ps(a.v, b.v, c.v)}; }

KERNEL_INLINE Oct oct(Quad low, Quad high) { return {_mm256_set_m128(high.v, low.v)}; }
KERNEL_INLINE Oct oct(float a) { return {_mm256_set1_ps(a)}; }
KERNEL_INLINE Oct load_oct(const float* from) { return {_mm256_loadu_ps(from)}; }
KERNEL_INLINE void store(float* to, Oct a) { _mm256_storeu_ps(to, a.v); }
KERNEL_INLINE Quad low(Oct a) { return {_mm256_castps256_ps128(a.v)}; }
KERNEL_INLINE Quad high(Oct a) { return {_mm256_extractf128_ps(a.v, 1)}; }
KERNEL_INLINE Oct operator-(Oct a, Oct b) { return {_mm256_sub_ps(a.v, b.v)}; }
KERNEL_INLINE Oct operator*(Oct a, Oct b) { return {_mm256_mul_ps(a.v, b.v)}; }
KERNEL_INLINE Oct multiply_add(Oct a, Oct b, Oct c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }

#else

#ifdef __GNUC__
using Quad = float __attribute__((vector_size(16)));
#else
struct Quad {
    float a, b, c, d;
};
KERNEL_INLINE Quad operator+(Quad p, Quad q) { return {p.a + q.a, p.b + q.b, p.c + q.c, p.d + q.d}; }
KERNEL_INLINE Quad operator-(Quad p, Quad q) { return {p.a - q.a, p.b - q.b, p.c - q.c, p.d - q.d}; }
KERNEL_INLINE Quad operator*(Quad p, Quad q) { return {p.a * q.a, p.b * q.b, p.c * q.c, p.d * q.d}; }
#endif
struct Oct {
    Quad low, high;
};

KERNEL_INLINE Quad quad(float a, float b, float c, float d) { return Quad{a, b, c, d}; }
KERNEL_INLINE Quad quad(float a) { return Quad{a, a, a, a}; }
KERNEL_INLINE Quad load_quad(const float* from) {
    Quad a;
    std::memcpy(&a, from, sizeof a);
    return a;
}
KERNEL_INLINE void store(float* to, Quad a) { std::memcpy(to, &a, sizeof a); }
KERNEL_INLINE Quad multiply_add(Quad a, Quad b, Quad c) { return a * b + c; }

KERNEL_INLINE Oct oct(Quad low, Quad high) { return {low, high}; }
KERNEL_INLINE Oct oct(float a) { return {quad(a), quad(a)}; }
KERNEL_INLINE Oct load_oct(const float* from) { return {load_quad(from), load_quad(from + 4)}; }
KERNEL_INLINE void store(float* to, Oct a) { store(to, a.low), store(to + 4, a.high); }
KERNEL_INLINE Quad low(Oct a) { return a.low; }
KERNEL_INLINE Quad high(Oct a) { return a.high; }
KERNEL_INLINE Oct operator-(Oct a, Oct b) { return {a.low - b.low, a.high - b.high}; }
KERNEL_INLINE Oct operator*(Oct a, Oct b) { return {a.low * b.low, a.high * b.high}; }
KERNEL_INLINE Oct multiply_add(Oct a, Oct b, Oct c) {
    return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
}

#endif

}  // namespace
}  // namespace chroma3d::simd
