// Drives SIFT: builds the octaves, ranks their extrema, and describes only those that are kept.
#include "detector.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "../../native/buffer.h"
#include "stages.h"

namespace chroma3d::sift {

class Extrema : public std::vector<Extremum> {};

void add_extremum(Extrema& extrema, const Extremum& extremum) { extrema.push_back(extremum); }

namespace {

constexpr float photo_sigma = 0.5f;  // the blur that a photo is taken to have, in its pixels

int64_t stride_of(int width) { return (width + block - 1) / block * block + block; }

float layer_sigma(int layer) { return base_sigma * std::exp2(float(layer) / intervals); }

float blur_between(float from, float to) { return std::sqrt(to * to - from * from); }

// Takes every other pixel of every other row.
void halve(const Layer& from, const Layer& to) {
    for (int y = 0; y < to.height; ++y) {
        const float* in = from.pixels + 2 * y * from.stride;
        float* out = to.pixels + y * to.stride;
        for (int x = 0; x < to.width; ++x) out[x] = in[2 * x];
        std::fill(out + to.width, out + to.stride, 0.0f);
    }
}

// Builds the scale space, from twice the photo's size down, and lists its extrema.
std::vector<Octave> search_octaves(const Detection& problem, CpuPath path, Extrema& extrema) {
    std::vector<Layer> shapes;
    int64_t size = scratch_rows * stride_of(2 * problem.width);
    for (int w = 2 * problem.width, h = 2 * problem.height; std::min(w, h) > 2 * border; w /= 2, h /= 2) {
        shapes.push_back({nullptr, w, h, stride_of(w)});
        size += layer_count * h * stride_of(w);
    }
    thread_local Buffer<float> memory;  // a worker keeps it from photo to photo
    float* const scratch = memory.reserve(size);
    float* unused = scratch + scratch_rows * stride_of(2 * problem.width);

    const auto blur = FOR_CPU_PATH(path, blur);
    std::vector<Octave> octaves(shapes.size());
    for (int index = 0; index < int(octaves.size()); ++index) {
        Layer* layers = octaves[index].layers;
        for (int k = 0; k < layer_count; ++k, unused += shapes[index].height * shapes[index].stride)
            layers[k] = shapes[index], layers[k].pixels = unused;
        if (index == 0) {
            FOR_CPU_PATH(path, double_size)(problem.grey, layers[1], scratch);
            blur(layers[1], layers[0], blur_between(2 * photo_sigma, base_sigma), scratch);
        } else {
            halve(octaves[index - 1].layers[intervals], layers[0]);
        }
        for (int k = 1; k < layer_count; ++k)
            blur(layers[k - 1], layers[k], blur_between(layer_sigma(k - 1), layer_sigma(k)), scratch);
        FOR_CPU_PATH(path, find_extrema)(octaves[index], index, problem.min_contrast, extrema, scratch);
    }
    return octaves;
}

}  // namespace

int detect(const Detection& problem, CpuPath path) {
    Extrema extrema;
    const std::vector<Octave> octaves = search_octaves(problem, path, extrema);
    const auto rank = [](const Extremum& e) { return std::tuple(-e.contrast, e.octave, e.y, e.x, e.sigma); };
    std::sort(extrema.begin(), extrema.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
    // Two samples may have moved to one peak.
    const auto end =
        std::unique(extrema.begin(), extrema.end(), [&](auto& a, auto& b) { return rank(a) == rank(b); });

    int count = 0;
    for (auto point = extrema.begin(); point != end && count < problem.capacity; ++point) {
        // Every octave's first pixel is centred where that of the doubled photo is.
        const float scale = std::ldexp(0.5f, point->octave), x = point->x * scale + 0.25f,
                    y = point->y * scale + 0.25f;
        if (problem.valid && !problem.valid[int64_t(y) * problem.width + int64_t(x)]) continue;
        const Layer& layer = octaves[point->octave].layers[point->layer];
        float turns[max_orientations] = {problem.turns};
        const int found =
            std::isnan(problem.turns) ? FOR_CPU_PATH(path, find_orientations)(layer, *point, turns) : 1;
        for (int k = 0; k < found && count < problem.capacity; ++k, ++count) {
            const float fields[] = {x, y, point->sigma * scale, point->contrast, turns[k]};
            std::copy(std::begin(fields), std::end(fields), problem.keypoints + count * std::size(fields));
            FOR_CPU_PATH(path, describe)(layer, *point, turns[k],
                                         problem.descriptors + int64_t(count) * descriptor_size);
        }
    }
    return count;
}

}  // namespace chroma3d::sift
