// The interface between the detector (detector.cpp) and the hot loops (the other sources here).
// Section numbers are those of Lowe 2004, "Distinctive Image Features from Scale-Invariant Keypoints".
#pragma once

#include <cstdint>

namespace chroma3d::sift {

constexpr int intervals = 3;  // of scale, in an octave
constexpr int layer_count = intervals + 3;
constexpr float base_sigma = 1.6f;  // of an octave's first layer, in its pixels
constexpr int border = 5;           // pixels, in which no keypoint lies
constexpr int max_radius = 12;      // of a blur
constexpr int max_orientations = 18;
constexpr int descriptor_size = 128;

// Rows are padded to whole blocks, and then by one block more. The padding holds finite numbers.
constexpr int block = 32;
struct Layer {
    float* pixels;
    int width, height;
    int64_t stride;
};

struct Octave {
    Layer layers[layer_count];  // ever more blurred
};

// An extremum of the difference of Gaussians. Lengths are in pixels of its octave.
struct Extremum {
    float x, y, sigma, contrast;
    int octave, layer;
};

class Extrema;
void add_extremum(Extrema&, const Extremum&);

constexpr int scratch_rows = 3 * (layer_count - 1) + 2 * intervals + 1;

#define DECLARE_STAGES(path)                                                                   \
    namespace path {                                                                           \
    /* Enlarges [to.height / 2, to.width / 2] bytes bilinearly, into values in 0..1. */        \
    void double_size(const uint8_t* grey, const Layer& to, float* scratch);                    \
    void blur(const Layer& from, const Layer& to, float sigma, float* scratch);                \
    /* Sections 3.1 and 4. */                                                                  \
    void find_extrema(const Octave&, int index, float min_contrast, Extrema&, float* scratch); \
    /* Section 5. Writes angles in turns, clockwise from the x axis, and returns how many. */  \
    int find_orientations(const Layer&, const Extremum&, float* turns);                        \
    /* Section 6. The descriptor has a length of 1, or of 0 where there is no gradient. */     \
    void describe(const Layer&, const Extremum&, float turns, float* descriptor);              \
    }
DECLARE_STAGES(portable)
DECLARE_STAGES(avx2)
DECLARE_STAGES(avx512)
#undef DECLARE_STAGES

}  // namespace chroma3d::sift
