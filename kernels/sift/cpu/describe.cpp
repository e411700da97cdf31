// Histograms of the gradients around a keypoint: its orientations, and its descriptor. Compiled once per CPU
// path.
#include "../../native/lanes.h"
#include "stages.h"

namespace chroma3d::sift::CPU_PATH {
namespace {

using namespace lanes;

constexpr float two_pi = 6.2831853f;
constexpr float lane_numbers[lane_count] = {0, 1, 2, 3, 4, 5, 6, 7};

constexpr int orientation_bins = 2 * max_orientations;
constexpr float window_sigmas = 1.5f;  // of the Gaussian that weighs the votes for an orientation
constexpr float least_peak = 0.8f;     // of the highest, to count as an orientation too

constexpr int cells = 4;          // a side of the descriptor. Each has `lane_count` bins of direction.
constexpr float cell_sigmas = 3;  // a cell's width
constexpr float max_entry = 0.2f;
// The layer is blurred by a third of a cell, so this many samples to a cell miss nothing.
constexpr int cell_samples = 4;
constexpr int side = (cells + 1) * cell_samples, sample_count = side * side;
static_assert(cells * cells * lane_count == descriptor_size && sample_count % lane_count == 0);

// The direction of (x, y) in turns, from 0 to 1, to within 0.04 degrees.
KERNEL_INLINE Lanes direction(Lanes x, Lanes y) {
    const Lanes across = magnitude(x), down = magnitude(y);
    const Lanes t = lesser(across, down) / (greater(across, down) + 1e-20f), square = t * t;
    Lanes turns = t * multiply_add(square, multiply_add(square, 0.012628f, -0.045946f), 0.158416f);
    turns = select(across < down, 0.25f - turns, turns);
    turns = select(x < 0.0f, 0.5f - turns, turns);
    return select(y < 0.0f, 1.0f - turns, turns);
}

// Where the descriptor's samples lie, in cells from its centre.
struct Lattice {
    float u[sample_count], v[sample_count];
    float shares[cells][side];  // of a row or column of samples in each of cells, times the Gaussian window

    Lattice() {
        const auto place = [](int k) { return (k - (side - 1) / 2.0f) / cell_samples; };
        for (int k = 0; k < sample_count; ++k) u[k] = place(k % side), v[k] = place(k / side);
        for (int cell = 0; cell < cells; ++cell)
            for (int k = 0; k < side; ++k)
                shares[cell][k] = (1 - fabsf(place(k) - cell + (cells - 1) / 2.0f)) *
                                  expf(-place(k) * place(k) * 2 / (cells * cells));
    }
};

// Sums a row or column of histograms into one cell. They are `step` apart.
KERNEL_INLINE Lanes pool(const Lattice& lattice, int cell, const Lanes* histograms, int step) {
    Lanes total = 0.0f;
    for (int k = cell * cell_samples; k < (cell + 2) * cell_samples; ++k)
        total = multiply_add(lattice.shares[cell][k], histograms[k * step], total);
    return total;
}

KERNEL_INLINE void normalize(Lanes* histograms) {
    Lanes squares = 0.0f;
    for (int k = 0; k < cells * cells; ++k) squares = multiply_add(histograms[k], histograms[k], squares);
    const Lanes scale = 1 / (sqrtf(sum(squares)) + 1e-20f);
    for (int k = 0; k < cells * cells; ++k) histograms[k] = histograms[k] * scale;
}

}  // namespace

int find_orientations(const Layer& layer, const Extremum& point, float* turns) {
    const float sigma = window_sigmas * point.sigma, falloff = -1.442695f / (2 * sigma * sigma);
    const int radius = int(3 * sigma + 0.5f), cx = int(point.x + 0.5f), cy = int(point.y + 0.5f);
    const int left = cx > radius ? cx - radius : 1, top = cy > radius ? cy - radius : 1;
    const int right = cx + radius < layer.width - 1 ? cx + radius : layer.width - 2;
    const int bottom = cy + radius < layer.height - 1 ? cy + radius : layer.height - 2;

    float votes[orientation_bins + 1][lane_count] = {};  // by lane, so that no addition waits for the last
    for (int y = top; y <= bottom; ++y) {
        for (int x = left; x <= right; x += lane_count) {
            const float* at = layer.pixels + y * layer.stride + x;
            const Lanes gx = load(at + 1) - load(at - 1),
                        gy = load(at + layer.stride) - load(at - layer.stride);
            const Lanes dx = load(lane_numbers) + (x - point.x), dy = y - point.y;
            const Lanes weight = first_lanes(right + 1 - x) & rough_exp2((dx * dx + dy * dy) * falloff);
            int32_t bins[lane_count];
            float sizes[lane_count];
            store(bins, truncate_to_bits(multiply_add(direction(gx, gy), float(orientation_bins), 0.5f)));
            store(sizes, weight * square_root(gx * gx + gy * gy));
            for (int k = 0; k < lane_count; ++k) votes[bins[k]][k] += sizes[k];
        }
    }
    store(votes[0], load(votes[0]) + load(votes[orientation_bins]));

    float raw[orientation_bins], smooth[orientation_bins], highest = 0;
    const auto around = [](const float* bins, int k) {
        return bins[(k + orientation_bins) % orientation_bins];
    };
    for (int k = 0; k < orientation_bins; ++k) raw[k] = sum(load(votes[k]));
    for (int k = 0; k < orientation_bins; ++k) {
        smooth[k] = 6 * raw[k] + 4 * (around(raw, k - 1) + around(raw, k + 1)) + around(raw, k - 2) +
                    around(raw, k + 2);
        highest = smooth[k] > highest ? smooth[k] : highest;
    }
    int count = 0;
    for (int k = 0; k < orientation_bins; ++k) {
        const float rise = smooth[k] - around(smooth, k - 1), fall = smooth[k] - around(smooth, k + 1);
        if (rise > 0 && fall > 0 && smooth[k] >= least_peak * highest)
            turns[count++] = (k + (rise - fall) / (2 * (rise + fall))) / orientation_bins;
    }
    return count;
}

void describe(const Layer& layer, const Extremum& point, float turns, float* descriptor) {
    static const Lattice lattice;
    const float width = cell_sigmas * point.sigma;
    const Lanes cosine = width * cosf(two_pi * turns), sine = width * sinf(two_pi * turns);

    Lanes samples[sample_count];  // each a histogram, in which the sample's direction is shared by two bins
    for (int start = 0; start < sample_count; start += lane_count) {
        const Lanes u = load(lattice.u + start), v = load(lattice.v + start);
        const Lanes x = cosine * u - sine * v + (point.x + 0.5f),
                    y = sine * u + cosine * v + (point.y + 0.5f);
        const Lanes inner_x = clamp(x, 1.0f, layer.width - 1.5f),
                    inner_y = clamp(y, 1.0f, layer.height - 1.5f);
        int32_t columns[lane_count], rows[lane_count];
        store(columns, truncate_to_bits(inner_x)), store(rows, truncate_to_bits(inner_y));
        float across[lane_count], down[lane_count], bins[lane_count], sizes[lane_count];
        for (int k = 0; k < lane_count; ++k) {
            const float* at = layer.pixels + rows[k] * layer.stride + columns[k];
            across[k] = at[1] - at[-1], down[k] = at[layer.stride] - at[-layer.stride];
        }
        const Lanes gx = load(across), gy = load(down);
        const Lanes is_inside = magnitude(x - inner_x) + magnitude(y - inner_y) <= 0.0f;
        store(sizes, is_inside & square_root(gx * gx + gy * gy));
        store(bins, direction(gx * cosine + gy * sine, gx * sine - gy * cosine) *
                        float(lane_count));  // anticlockwise
        for (int k = 0; k < lane_count; ++k) {
            const Lanes distance = magnitude(load(lane_numbers) - bins[k]);
            samples[start + k] =
                greater(1.0f - lesser(distance, float(lane_count) - distance), 0.0f) * sizes[k];
        }
    }

    Lanes by_row[side * cells], histograms[cells * cells];
    for (int k = 0; k < side * cells; ++k)
        by_row[k] = pool(lattice, k % cells, samples + k / cells * side, 1);
    for (int k = 0; k < cells * cells; ++k)
        histograms[k] = pool(lattice, k / cells, by_row + k % cells, cells);
    normalize(histograms);
    for (Lanes& histogram : histograms) histogram = lesser(histogram, max_entry);
    normalize(histograms);
    for (int k = 0; k < cells * cells; ++k) store(descriptor + k * lane_count, histograms[k]);
}

}  // namespace chroma3d::sift::CPU_PATH
