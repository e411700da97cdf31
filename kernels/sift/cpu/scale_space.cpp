// The Gaussian scale space, and the extrema of its differences. Compiled once per CPU path.
#include "../../native/lanes.h"
#include "stages.h"

namespace chroma3d::sift::CPU_PATH {
namespace {

using namespace lanes;

constexpr int block_vectors = block / lane_count;
constexpr int difference_count = layer_count - 1;
constexpr int max_moves = 5;            // of an extremum to a neighbouring sample
constexpr float max_edge_ratio = 10;    // of the two principal curvatures
constexpr float least_sampled = 0.75f;  // of an extremum's contrast, that its nearest sample has

// Mirrors an index about the first and the last sample.
KERNEL_INLINE int reflect(int index, int size) {
    while (index < 0 || index >= size) index = index < 0 ? -index : 2 * (size - 1) - index;
    return index;
}

// Convolves `width` pixels with symmetric `taps`. `row(k)` is the input, shifted by k along the direction.
template <class Row>
KERNEL_INLINE void convolve(Row row, const float* taps, int radius, int width, float* out) {
    for (int x = 0; x < width; x += block) {
        Lanes sums[block_vectors];
        for (int v = 0; v < block_vectors; ++v) sums[v] = taps[0] * load(row(0) + x + v * lane_count);
        for (int k = 1; k <= radius; ++k) {
            const float *before = row(-k) + x, *after = row(k) + x;
            const Lanes tap = taps[k];
            for (int v = 0; v < block_vectors; ++v)
                sums[v] =
                    multiply_add(tap, load(before + v * lane_count) + load(after + v * lane_count), sums[v]);
        }
        for (int v = 0; v < block_vectors; ++v) store(out + x + v * lane_count, sums[v]);
    }
    std::memset(out + (width + block - 1) / block * block, 0, block * sizeof(float));
}

// Fits a quadratic around a sample of the differences, and keeps its peak if that is distinct and no edge.
void localize(const Octave& octave, int index, int x, int y, int layer, float min_contrast, Extrema& found) {
    const Layer& shape = octave.layers[0];
    const auto at = [&](int dx, int dy, int ds) {
        const int64_t offset = (y + dy) * shape.stride + x + dx;
        return octave.layers[layer + ds + 1].pixels[offset] - octave.layers[layer + ds].pixels[offset];
    };
    for (int move = 0; move < max_moves; ++move) {
        const float value = at(0, 0, 0);
        const float gx = (at(1, 0, 0) - at(-1, 0, 0)) / 2, xx = at(1, 0, 0) + at(-1, 0, 0) - 2 * value;
        const float gy = (at(0, 1, 0) - at(0, -1, 0)) / 2, yy = at(0, 1, 0) + at(0, -1, 0) - 2 * value;
        const float gs = (at(0, 0, 1) - at(0, 0, -1)) / 2, ss = at(0, 0, 1) + at(0, 0, -1) - 2 * value;
        const float xy = (at(1, 1, 0) - at(-1, 1, 0) - at(1, -1, 0) + at(-1, -1, 0)) / 4;
        const float xs = (at(1, 0, 1) - at(-1, 0, 1) - at(1, 0, -1) + at(-1, 0, -1)) / 4;
        const float ys = (at(0, 1, 1) - at(0, -1, 1) - at(0, 1, -1) + at(0, -1, -1)) / 4;

        // The Hessian's cofactors give its inverse.
        const float cxx = yy * ss - ys * ys, cyy = xx * ss - xs * xs, css = xx * yy - xy * xy;
        const float cxy = xs * ys - xy * ss, cxs = xy * ys - xs * yy, cys = xy * xs - xx * ys;
        const float determinant = xx * cxx + xy * cxy + xs * cxs;
        if (determinant == 0) return;
        const float dx = -(cxx * gx + cxy * gy + cxs * gs) / determinant;
        const float dy = -(cxy * gx + cyy * gy + cys * gs) / determinant;
        const float ds = -(cxs * gx + cys * gy + css * gs) / determinant;

        if (fabsf(dx) < 0.5f && fabsf(dy) < 0.5f && fabsf(ds) < 0.5f) {
            const float contrast = fabsf(value + (gx * dx + gy * dy + gs * ds) / 2), trace = xx + yy;
            const bool is_corner =
                trace * trace * max_edge_ratio < (max_edge_ratio + 1) * (max_edge_ratio + 1) * css;
            const float sigma = base_sigma * exp2f((layer + ds) / intervals);
            if (is_corner && contrast >= min_contrast)
                add_extremum(found, {x + dx, y + dy, sigma, contrast, index, layer});
            return;
        }
        if (!(fabsf(dx) < shape.width && fabsf(dy) < shape.height && fabsf(ds) < intervals)) return;
        x += int(lrintf(dx)), y += int(lrintf(dy)), layer += int(lrintf(ds));
        if (layer < 1 || layer > intervals) return;
        if (x < border || x >= shape.width - border || y < border || y >= shape.height - border) return;
    }
}

}  // namespace

void double_size(const uint8_t* grey, const Layer& to, float* scratch) {
    const int width = to.width / 2, height = to.height / 2;
    for (int y = 0; y < to.height; ++y) {
        const int near = y / 2, far = y % 2 ? near + (near + 1 < height) : near - (near > 0);
        const uint8_t *near_row = grey + int64_t(near) * width, *far_row = grey + int64_t(far) * width;
        float *mixed = scratch + 1, *out = to.pixels + y * to.stride;
        for (int x = 0; x < width; ++x) mixed[x] = (3 * near_row[x] + far_row[x]) * (1.0f / (16 * 255));
        mixed[-1] = mixed[0], mixed[width] = mixed[width - 1];
        for (int x = 0; x < width; ++x)
            out[2 * x] = 3 * mixed[x] + mixed[x - 1], out[2 * x + 1] = 3 * mixed[x] + mixed[x + 1];
        std::memset(out + to.width, 0, (to.stride - to.width) * sizeof(float));
    }
}

void blur(const Layer& from, const Layer& to, float sigma, float* scratch) {
    const int radius = int(3.5f * sigma + 0.5f), width = from.width;
    float taps[max_radius + 1], total = -1;
    for (int k = 0; k <= radius; ++k) total += 2 * (taps[k] = expf(-k * k / (2 * sigma * sigma)));
    for (int k = 0; k <= radius; ++k) taps[k] /= total;

    float* line = scratch + block;
    for (int y = 0; y < from.height; ++y) {
        const float* rows[2 * max_radius + 1];
        for (int k = -radius; k <= radius; ++k)
            rows[max_radius + k] = from.pixels + reflect(y + k, from.height) * from.stride;
        convolve([&](int k) { return rows[max_radius + k]; }, taps, radius, width, line);
        for (int k = 1; k <= radius; ++k)
            line[-k] = line[reflect(-k, width)], line[width - 1 + k] = line[reflect(width - 1 + k, width)];
        convolve([&](int k) { return line + k; }, taps, radius, width, to.pixels + y * to.stride);
    }
}

void find_extrema(const Octave& octave, int index, float min_contrast, Extrema& found, float* scratch) {
    const Layer shape = octave.layers[0];
    const int64_t stride = shape.stride;
    // The last three rows of each difference; and for each inner one, its range over 3 rows and 3 scales.
    const auto differences = [=](int y, int layer) {
        return scratch + (y % 3 * difference_count + layer) * stride;
    };
    float *highs = scratch + 3 * difference_count * stride, *lows = highs + intervals * stride;

    for (int below = border - 1; below <= shape.height - border; ++below) {
        for (int layer = 0; layer < difference_count; ++layer) {
            const float* finer = octave.layers[layer].pixels + below * stride;
            const float* coarser = octave.layers[layer + 1].pixels + below * stride;
            float* row = differences(below, layer);
            for (int x = 0; x < stride; x += lane_count) store(row + x, load(coarser + x) - load(finer + x));
        }
        const int y = below - 1;
        if (y < border) continue;

        for (int x = 0; x < stride; x += lane_count) {
            Lanes high[difference_count], low[difference_count];
            for (int layer = 0; layer < difference_count; ++layer) {
                const Lanes a = load(differences(0, layer) + x), b = load(differences(1, layer) + x),
                            c = load(differences(2, layer) + x);
                high[layer] = greater(greater(a, b), c), low[layer] = lesser(lesser(a, b), c);
            }
            for (int i = 0; i < intervals; ++i) {
                store(highs + i * stride + x, greater(greater(high[i], high[i + 1]), high[i + 2]));
                store(lows + i * stride + x, lesser(lesser(low[i], low[i + 1]), low[i + 2]));
            }
        }
        const Lanes least = least_sampled * min_contrast;
        for (int i = 0; i < intervals; ++i) {
            const float *row = differences(y, i + 1), *high = highs + i * stride, *low = lows + i * stride;
            for (int x = border; x < shape.width - border; x += lane_count) {
                const Lanes top = greater(greater(load(high + x - 1), load(high + x + 1)), load(high + x));
                const Lanes bottom = lesser(lesser(load(low + x - 1), load(low + x + 1)), load(low + x));
                const Lanes value = load(row + x);
                const Lanes is_extreme = (value >= greater(top, least)) | (value <= lesser(bottom, -least));
                if (!any(is_extreme)) continue;
                int32_t flags[lane_count];
                store(flags, is_extreme);
                for (int k = 0; k < lane_count && x + k < shape.width - border; ++k)
                    if (flags[k]) localize(octave, index, x + k, y, i + 1, min_contrast, found);
            }
        }
    }
}

}  // namespace chroma3d::sift::CPU_PATH
