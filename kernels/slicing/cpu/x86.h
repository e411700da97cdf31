// The loops of rows.cpp that gain from x86 intrinsics. Each does as many whole vectors as fit and
// returns how far it got; the portable loop does the rest.
#pragma once

#include "../../native/simd.h"
#include "rows.h"

namespace chroma3d::slicing::CPU_PATH {

#ifdef __AVX2__
KERNEL_INLINE int widen_with_avx2(const uint8_t* from, int count, float* to) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m256i values =
            _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from + i)));
        _mm256_storeu_ps(to + i,
                         _mm256_mul_ps(_mm256_cvtepi32_ps(values), _mm256_set1_ps(to_unit<uint8_t>(1))));
    }
    return i;
}

// Each half of a register takes four pixels, so that no shuffle crosses the halves: those are slow on AMD.
KERNEL_INLINE int locate_with_avx2(Chunk& chunk, const int32_t* x_entries, int levels) {
    const __m256 top = _mm256_set1_ps(float(levels - 1));
    const __m256i last_cell = _mm256_set1_epi32(cell_count(levels) - 1);
    const int count = chunk.count;
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        const auto part = [&](int n) {
            return _mm256_loadu2_m128(chunk.rgb + 3 * i + n + 12, chunk.rgb + 3 * i + n);
        };
        const __m256 rgbr = part(0), gbrg = part(4), brgb = part(8);
        const __m256 gbgb = _mm256_shuffle_ps(rgbr, gbrg, 0b01'00'10'01);  // of pixels 0 and 1
        const __m256 rgrg = _mm256_shuffle_ps(gbrg, brgb, 0b10'01'11'10);  // of pixels 2 and 3
        __m256 guide =
            _mm256_mul_ps(_mm256_shuffle_ps(gbgb, rgrg, 0b11'01'10'00), _mm256_set1_ps(guide_green));
        guide =
            _mm256_fmadd_ps(_mm256_shuffle_ps(rgbr, rgrg, 0b10'00'11'00), _mm256_set1_ps(guide_red), guide);
        guide =
            _mm256_fmadd_ps(_mm256_shuffle_ps(gbgb, brgb, 0b11'00'11'01), _mm256_set1_ps(guide_blue), guide);
        // The maximum returns its second argument when the first is NaN.
        const __m256 z = _mm256_min_ps(_mm256_max_ps(_mm256_mul_ps(guide, top), _mm256_setzero_ps()), top);
        const __m256i cells = _mm256_min_epi32(_mm256_cvttps_epi32(z), last_cell);
        const __m256i level_0 = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x_entries + i));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(chunk.entries + i), _mm256_add_epi32(level_0, cells));
        _mm256_storeu_ps(chunk.z_fractions + i, _mm256_sub_ps(z, _mm256_cvtepi32_ps(cells)));
    }
    return i;
}

// Compilers miss that packing saturates. NaN passes the minimum, becomes INT_MIN, and so packs to 0.
template <class Pixel>
KERNEL_INLINE int narrow_with_avx2(const float* from, int count, Pixel* to) {
    const auto rounded = [from](int i) {
        const __m256 top = _mm256_set1_ps(white<Pixel>);
        const __m256 scaled = _mm256_fmadd_ps(_mm256_loadu_ps(from + i), top, _mm256_set1_ps(0.5f));
        return _mm256_cvttps_epi32(_mm256_min_ps(top, scaled));
    };
    constexpr int step = 32 / sizeof(Pixel);
    int i = 0;
    for (; i + step <= count; i += step) {
        __m256i packed = _mm256_packus_epi32(rounded(i), rounded(i + 8));
        if constexpr (sizeof(Pixel) == 1) {
            packed = _mm256_packus_epi16(packed, _mm256_packus_epi32(rounded(i + 16), rounded(i + 24)));
            packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        } else {
            packed = _mm256_permute4x64_epi64(packed, 0b11'01'10'00);
        }
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), packed);
    }
    return i;
}
#endif

#ifdef __AVX512F__
// One register holds a pixel's entry and the one above it. Four pixels are then folded together,
// first along the guide and then along x. Like the portable loop, this writes past its last pixel.
KERNEL_INLINE int blend_with_avx512(const Chunk& chunk, const float* table, int64_t plane, float* results) {
    const auto transformed = [&](int64_t i) {
        const float* entry = table + affine_entry * int64_t(chunk.entries[i]);
        __m512 sum = _mm512_loadu_ps(entry + 3 * plane);
        for (int k = 0; k < 3; ++k)
            sum = _mm512_fmadd_ps(_mm512_set1_ps(chunk.rgb[3 * i + k]), _mm512_loadu_ps(entry + k * plane),
                                  sum);
        return sum;  // left below, step below, left above, step above
    };
    const auto along_guide = [&](int64_t i) {
        const __m512 first = transformed(i), second = transformed(i + 1);
        const __m512 below = _mm512_shuffle_f32x4(first, second, 0b01'00'01'00);
        const __m512 above = _mm512_shuffle_f32x4(first, second, 0b11'10'11'10);
        const __m512 fractions = _mm512_mask_blend_ps(0xff00, _mm512_set1_ps(chunk.z_fractions[i]),
                                                      _mm512_set1_ps(chunk.z_fractions[i + 1]));
        return _mm512_fmadd_ps(fractions, _mm512_sub_ps(above, below), below);  // left, step, for each pixel
    };
    const __m512i each_four_times = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    const __m512i without_padding = _mm512_setr_epi32(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 3, 3, 3, 3);
    const int count = chunk.count;
    int i = 0;
    for (; i + 4 <= count; i += 4) {
        const __m512 first = along_guide(i), second = along_guide(i + 2);
        const __m512 lefts = _mm512_shuffle_f32x4(first, second, 0b10'00'10'00);
        const __m512 steps = _mm512_shuffle_f32x4(first, second, 0b11'01'11'01);
        const __m512 fractions = _mm512_permutexvar_ps(
            each_four_times, _mm512_castps128_ps512(_mm_loadu_ps(chunk.x_fractions + i)));
        const __m512 colours = _mm512_fmadd_ps(fractions, steps, lefts);
        _mm512_storeu_ps(results + 3 * i, _mm512_permutexvar_ps(without_padding, colours));
    }
    return i;
}
#endif

}  // namespace chroma3d::slicing::CPU_PATH
