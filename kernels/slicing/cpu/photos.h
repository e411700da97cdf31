// Slicing an 8-bit photo with AVX-512, sixteen pixels at a time.
//
// A register holds one number of the affine matrix for each of up to 16 cells along the guide. So a
// permutation looks that number up for 16 pixels at once, where rows.cpp loads an entry for each pixel.
// The registers serve one cell along x, so this pays only if cells are wide, as a photo's are.
#pragma once

#include "../../native/prefetch.h"
#include "../../native/simd.h"
#include "rows.h"

#ifdef __AVX512F__
namespace chroma3d::slicing::CPU_PATH::photos {

constexpr int lanes = 16, least_cell_width = 4 * lanes;

// For each matrix column and output: the value, its step along the guide, along x, and along both.
struct CellTable {
    alignas(64) float terms[4][3][4][lanes];
};

KERNEL_INLINE bool suits(const Forward& problem) {
    const Shape& shape = problem.shape;
    return shape.channels == affine_channels && problem.image_type == PixelType::uint8 &&
           problem.result_type == PixelType::uint8 && cell_count(shape.levels) <= lanes &&
           shape.width >= least_cell_width * cell_count(shape.columns);
}

// Rearranges one cell of a table of rows.h, for colours in 0..255.
KERNEL_INLINE CellTable cell_table(const float* level_0, int64_t plane, int cells) {
    CellTable table{};
    for (int column = 0; column < 4; ++column)
        for (int output = 0; output < 3; ++output)
            for (int term = 0; term < 4; ++term)
                for (int cell = 0; cell < cells; ++cell) {
                    const float* below =
                        level_0 + column * plane + cell * affine_entry + term / 2 * 4 + output;
                    const float value = term % 2 ? below[affine_entry] - below[0] : below[0];
                    table.terms[column][output][term][cell] = column == 3 ? white<uint8_t> * value : value;
                }
    return table;
}

KERNEL_INLINE void interpolate(const CellTable& top, const CellTable& bottom, float fraction,
                               CellTable& row) {
    for (int column = 0; column < 4; ++column)
        for (int output = 0; output < 3; ++output)
            for (int term = 0; term < 4; ++term) {
                const __m512 from = _mm512_load_ps(top.terms[column][output][term]);
                const __m512 step = _mm512_sub_ps(_mm512_load_ps(bottom.terms[column][output][term]), from);
                _mm512_store_ps(row.terms[column][output][term],
                                _mm512_fmadd_ps(_mm512_set1_ps(fraction), step, from));
            }
}

// Slices the first `count` of 16 pixels.
KERNEL_INLINE void slice_pixels(const CellTable& table, int levels, const uint8_t* from,
                                const float* x_fractions, int count, uint8_t* to) {
    const __mmask64 bytes = (uint64_t(1) << 3 * count) - 1;
    const __m512i spread = _mm512_permutexvar_epi32(  // four pixels to each quarter of the register
        _mm512_setr_epi32(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0),
        _mm512_maskz_loadu_epi8(bytes, from));
    __m512 rgb[3];
    for (int k = 0; k < 3; ++k) {
        const __m512i picks = _mm512_set4_epi32(9 + k, 6 + k, 3 + k, k);
        rgb[k] = _mm512_cvtepi32_ps(_mm512_maskz_shuffle_epi8(0x1111'1111'1111'1111, spread, picks));
    }

    const float scale = float(levels - 1) / white<uint8_t>;
    __m512 z = _mm512_mul_ps(rgb[0], _mm512_set1_ps(scale * guide_red));
    z = _mm512_fmadd_ps(rgb[1], _mm512_set1_ps(scale * guide_green), z);
    z = _mm512_fmadd_ps(rgb[2], _mm512_set1_ps(scale * guide_blue), z);
    const __m512i cells = _mm512_min_epi32(_mm512_cvttps_epi32(z), _mm512_set1_epi32(cell_count(levels) - 1));
    const __m512 along_z = _mm512_sub_ps(z, _mm512_cvtepi32_ps(cells));
    const __m512 along_x = _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), x_fractions);
    const auto matrix = [&](int column, int output) {
        const auto term = [&](int n) {
            return _mm512_permutexvar_ps(cells, _mm512_load_ps(table.terms[column][output][n]));
        };
        return _mm512_fmadd_ps(along_x, _mm512_fmadd_ps(along_z, term(3), term(2)),
                               _mm512_fmadd_ps(along_z, term(1), term(0)));
    };

    __m512i packed = _mm512_setzero_si512();
    for (int output = 2; output >= 0; --output) {
        __m512 sum = _mm512_add_ps(matrix(3, output), _mm512_set1_ps(0.5f));
        for (int k = 0; k < 3; ++k) sum = _mm512_fmadd_ps(rgb[k], matrix(k, output), sum);
        // The maximum returns its second argument when the first is NaN.
        sum = _mm512_min_ps(_mm512_max_ps(sum, _mm512_setzero_ps()), _mm512_set1_ps(white<uint8_t>));
        packed = _mm512_or_si512(_mm512_slli_epi32(packed, 8), _mm512_cvttps_epi32(sum));
    }
    packed = _mm512_shuffle_epi8(packed, _mm512_set4_epi32(0, 0x0e0d0c0a, 0x09080605, 0x04020100));
    const __m512i gathered = _mm512_setr_epi32(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    _mm512_mask_storeu_epi8(to, bytes, _mm512_permutexvar_epi32(gathered, packed));
}

KERNEL_INLINE void forward(const Forward& problem, const Strip& strip, const Workspace& work) {
    const Shape& shape = problem.shape;
    const int64_t stride = 3 * int64_t(shape.width);
    for (int begin = 0, end = 0; begin < shape.width; begin = end) {
        while (end < shape.width && work.x_entries[end] == work.x_entries[begin]) ++end;
        const int level_0 = affine_entry * work.x_entries[begin], cells = cell_count(shape.levels);
        const CellTable top = cell_table(work.top + level_0, work.table_size / 4, cells);
        const CellTable bottom = cell_table(work.bottom + level_0, work.table_size / 4, cells);
        CellTable table;
        for (int y = strip.begin; y < strip.end; ++y) {
            interpolate(top, bottom, y_fraction(shape, strip, y), table);
            const uint8_t* from =
                static_cast<const uint8_t*>(problem.images) + 3 * row_start(shape, strip, y);
            uint8_t* to = static_cast<uint8_t*>(problem.results) + 3 * row_start(shape, strip, y);
            const int64_t ahead =
                y + 1 < strip.end ? stride : 0;  // the processor foresees no jump to a new row
            for (int x = begin; x < end; x += lanes) {
                prefetch(from + 3 * x + ahead);
                prefetch(to + 3 * x + ahead);
                slice_pixels(table, shape.levels, from + 3 * x, work.x_fractions + x, smaller(lanes, end - x),
                             to + 3 * x);
            }
        }
    }
}

}  // namespace chroma3d::slicing::CPU_PATH::photos
#endif
