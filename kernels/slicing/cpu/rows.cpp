// The hot loops of slicing, compiled once per CPU path. rows.h describes the tables.
//
// A row is worked in chunks that stay in the first-level cache: widen to floats, find each pixel's
// entry, blend, narrow. The blend uses explicit vectors; the compiler vectorizes the other loops,
// and x86.h replaces those that it vectorizes poorly there.
#include "rows.h"

#include "../../native/simd.h"
#include "photos.h"
#include "x86.h"

namespace chroma3d::slicing::CPU_PATH {
namespace {

using namespace simd;

template <class Pixel>
void widen(const Pixel* __restrict from, int count, float* __restrict to) {
    int i = 0;
#ifdef __AVX2__
    if constexpr (std::is_same_v<Pixel, uint8_t>) i = widen_with_avx2(from, count, to);
#endif
    for (; i < count; ++i) to[i] = to_unit(from[i]);
}

template <class Pixel>
void narrow(const float* __restrict from, int count, Pixel* __restrict to) {
    int i = 0;
#ifdef __AVX2__
    if constexpr (std::is_integral_v<Pixel>) i = narrow_with_avx2(from, count, to);
#endif
    for (; i < count; ++i) to[i] = from_unit<Pixel>(from[i]);
}

void locate(Chunk& __restrict chunk, const int32_t* __restrict x_entries, int levels) {
    const int count = chunk.count;
    int i = 0;
#ifdef __AVX2__
    i = locate_with_avx2(chunk, x_entries, levels);
#endif
    for (; i < count; ++i) {
        const float guide = guide_of(chunk.rgb[3 * i], chunk.rgb[3 * i + 1], chunk.rgb[3 * i + 2]);
        const Place z = place_at(guide_position(guide, levels), levels);
        chunk.entries[i] = x_entries[i] + z.cell;
        chunk.z_fractions[i] = z.fraction;
    }
}

// Fills `chunk` from column `x` of the row that starts at pixel number `row` of the batch.
template <class Problem>
void read_chunk(const Problem& problem, const Workspace& work, int64_t row, int x, Chunk& chunk) {
    chunk.count = smaller(chunk_size, problem.shape.width - x);
    chunk.x_fractions = work.x_fractions + x;
    with_pixel_type(problem.image_type, [&](auto pixel) {
        widen(static_cast<const decltype(pixel)*>(problem.images) + 3 * (row + x), 3 * chunk.count,
              chunk.rgb);
    });
    locate(chunk, work.x_entries + x, problem.shape.levels);
}

void interpolate(const float* __restrict top, const float* __restrict bottom, float fraction, int count,
                 float* __restrict table) {
    for (int i = 0; i < count; ++i) table[i] = top[i] + fraction * (bottom[i] - top[i]);
}

// The adjoint of `interpolate`. It leaves `table_grad` zero for the next row.
void spread(float* __restrict table_grad, float fraction, int count, float* __restrict top_grad,
            float* __restrict bottom_grad) {
    for (int i = 0; i < count; ++i) {
        top_grad[i] += (1.0f - fraction) * table_grad[i];
        bottom_grad[i] += fraction * table_grad[i];
        table_grad[i] = 0.0f;
    }
}

// One entry's matrices times a colour. `plane` is the distance between matrix columns.
KERNEL_INLINE Oct transform(const float* entry, int64_t plane, Oct red, Oct green, Oct blue) {
    Oct sum = multiply_add(red, load_oct(entry), load_oct(entry + 3 * plane));
    sum = multiply_add(green, load_oct(entry + plane), sum);
    return multiply_add(blue, load_oct(entry + 2 * plane), sum);
}

// Each pixel is stored as four floats, and the next pixel overwrites the fourth.
void blend_affine(const Chunk& chunk, const float* table, int64_t plane, float* __restrict results) {
    const int count = chunk.count;
    int64_t i = 0;
#ifdef __AVX512F__
    i = blend_with_avx512(chunk, table, plane, results);
#endif
    for (; i < count; ++i) {
        const float* entry = table + affine_entry * int64_t(chunk.entries[i]);
        const Oct red = oct(chunk.rgb[3 * i]), green = oct(chunk.rgb[3 * i + 1]),
                  blue = oct(chunk.rgb[3 * i + 2]);
        const Oct below = transform(entry, plane, red, green, blue);
        const Oct above = transform(entry + affine_entry, plane, red, green, blue);
        const Oct colour = multiply_add(oct(chunk.z_fractions[i]), above - below, below);
        store(results + 3 * i, multiply_add(quad(chunk.x_fractions[i]), high(colour), low(colour)));
    }
}

void blend_confidence(const Chunk& chunk, const float* table, float* __restrict results) {
    const int count = chunk.count;
    for (int i = 0; i < count; ++i) {
        const float* entry = table + confidence_entry * chunk.entries[i];
        const float below = entry[0] + chunk.x_fractions[i] * entry[1];
        const float above = entry[2] + chunk.x_fractions[i] * entry[3];
        results[i] = below + chunk.z_fractions[i] * (above - below);
    }
}

// The gradient of a pixel's result with respect to the two halves of a transformed entry.
KERNEL_INLINE Oct entry_weights(const float* grad, float x_fraction) {
    const Quad left = quad(grad[0], grad[1], grad[2], 0.0f);
    return oct(left, left * quad(x_fraction));
}

void affine_table_grad(const Chunk& chunk, const float* grads, int64_t plane, float* __restrict table_grad) {
    for (int i = 0; i < chunk.count; ++i) {
        const Oct weights = entry_weights(grads + 3 * i, chunk.x_fractions[i]);
        const Oct above = weights * oct(chunk.z_fractions[i]), below = weights - above;
        float* entry = table_grad + affine_entry * chunk.entries[i];
        for (int k = 0; k < 4; ++k, entry += plane) {
            const Oct input = oct(k < 3 ? chunk.rgb[3 * i + k] : 1.0f);
            store(entry, multiply_add(input, below, load_oct(entry)));
            store(entry + affine_entry, multiply_add(input, above, load_oct(entry + affine_entry)));
        }
    }
}

void confidence_table_grad(const Chunk& chunk, const float* grads, float* __restrict table_grad) {
    for (int i = 0; i < chunk.count; ++i) {
        const float above = grads[i] * chunk.z_fractions[i], below = grads[i] - above;
        float* entry = table_grad + confidence_entry * chunk.entries[i];
        entry[0] += below;
        entry[1] += below * chunk.x_fractions[i];
        entry[2] += above;
        entry[3] += above * chunk.x_fractions[i];
    }
}

constexpr float guide_weights[3] = {guide_red, guide_green, guide_blue};

// A colour acts on its result twice: through the matrix, and by moving the guide.
void affine_image_grad(const Chunk& chunk, const float* grads, const float* table, int64_t plane, int levels,
                       float* __restrict image_grads) {
    for (int i = 0; i < chunk.count; ++i) {
        const float* rgb = chunk.rgb + 3 * i;
        const float* entry = table + affine_entry * chunk.entries[i];
        const Oct weights = entry_weights(grads + 3 * i, chunk.x_fractions[i]);
        const Oct red = oct(rgb[0]), green = oct(rgb[1]), blue = oct(rgb[2]);
        const Oct rise = transform(entry + affine_entry, plane, red, green, blue) -
                         transform(entry, plane, red, green, blue);
        const Oct per_guide = rise * oct(guide_slope(guide_of(rgb[0], rgb[1], rgb[2]), levels));
        for (int k = 0; k < 3; ++k, entry += plane) {
            const Oct below = load_oct(entry), above = load_oct(entry + affine_entry);
            const Oct column = multiply_add(oct(chunk.z_fractions[i]), above - below, below);
            const Oct terms = weights * multiply_add(oct(guide_weights[k]), per_guide, column);
            float sums[4];
            store(sums, low(terms) + high(terms));
            image_grads[3 * i + k] = sums[0] + sums[1] + sums[2];
        }
    }
}

void confidence_image_grad(const Chunk& chunk, const float* grads, const float* table, int levels,
                           float* __restrict image_grads) {
    for (int i = 0; i < chunk.count; ++i) {
        const float* rgb = chunk.rgb + 3 * i;
        const float* entry = table + confidence_entry * chunk.entries[i];
        const float rise = entry[2] - entry[0] + chunk.x_fractions[i] * (entry[3] - entry[1]);
        const float guide_grad = grads[i] * rise * guide_slope(guide_of(rgb[0], rgb[1], rgb[2]), levels);
        for (int k = 0; k < 3; ++k) image_grads[3 * i + k] = guide_weights[k] * guide_grad;
    }
}

void forward(const Forward& problem, const Strip& strip, const Workspace& work) {
#ifdef __AVX512F__
    if (photos::suits(problem)) return photos::forward(problem, strip, work);
#endif
    const Shape& shape = problem.shape;
    const int outputs = result_channels(shape.channels);
    Chunk chunk;
    alignas(64) float results[3 * chunk_size + 4];
    for (int y = strip.begin; y < strip.end; ++y) {
        const int64_t row = row_start(shape, strip, y);
        interpolate(work.top, work.bottom, y_fraction(shape, strip, y), work.table_size, work.table);
        for (int x = 0; x < shape.width; x += chunk_size) {
            read_chunk(problem, work, row, x, chunk);
            if (shape.channels == affine_channels)
                blend_affine(chunk, work.table, work.table_size / 4, results);
            else blend_confidence(chunk, work.table, results);
            with_pixel_type(problem.result_type, [&](auto pixel) {
                auto* to = static_cast<decltype(pixel)*>(problem.results) + outputs * (row + x);
                narrow(results, outputs * chunk.count, to);
            });
        }
    }
}

void backward(const Backward& problem, const Strip& strip, const Workspace& work) {
    const Shape& shape = problem.shape;
    const bool affine = shape.channels == affine_channels;
    const int64_t plane = work.table_size / 4;
    Chunk chunk;
    for (int y = strip.begin; y < strip.end; ++y) {
        const int64_t row = row_start(shape, strip, y);
        const float fraction = y_fraction(shape, strip, y);
        if (problem.image_grads) interpolate(work.top, work.bottom, fraction, work.table_size, work.table);
        for (int x = 0; x < shape.width; x += chunk_size) {
            read_chunk(problem, work, row, x, chunk);
            const float* grads = problem.result_grads + result_channels(shape.channels) * (row + x);
            if (problem.grid_grads) {
                if (affine) affine_table_grad(chunk, grads, plane, work.table_grad);
                else confidence_table_grad(chunk, grads, work.table_grad);
            }
            if (problem.image_grads) {
                float* to = problem.image_grads + 3 * (row + x);
                if (affine) affine_image_grad(chunk, grads, work.table, plane, shape.levels, to);
                else confidence_image_grad(chunk, grads, work.table, shape.levels, to);
            }
        }
        if (problem.grid_grads)
            spread(work.table_grad, fraction, work.table_size, work.top_grad, work.bottom_grad);
    }
}

}  // namespace

const RowKernels row_kernels = {forward, backward};

}  // namespace chroma3d::slicing::CPU_PATH
