#pragma once

#include <cstdint>

#include "../../native/cpu_path.h"

namespace chroma3d::sift {

struct Detection {
    const uint8_t* grey;  // [height, width]
    const bool* valid;    // likewise, or null
    int width, height;
    float min_contrast;
    float turns;  // the orientation of every keypoint; or NaN, for their own
    int capacity;
    float* keypoints;    // [capacity, 5]: x, y, sigma, contrast and turns, as interface.py describes them
    float* descriptors;  // [capacity, 128]
};

// Writes the keypoints of the highest contrast, and returns their number.
int detect(const Detection&, CpuPath);

}  // namespace chroma3d::sift
