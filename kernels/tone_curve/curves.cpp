// Logarithm, bends and exponential in one pass. Compiled once per CPU path.
#include "curves.h"

#include "../native/lanes.h"

namespace chroma3d::tone_curve::CPU_PATH {

using namespace lanes;

void apply(const Curves& curves) {
    for (int64_t curve = 0; curve < curves.count; ++curve) {
        const float* knots = curves.knots + curve * curves.knot_count;
        const float* bends = curves.bends + curve * curves.knot_count;
        const auto map = [&](Lanes value) {
            const Lanes lifted = greater(0.0f, value) + curves.black, log = 0.69314718f * logarithm2(lifted);
            Lanes change = 0.0f;
            for (int64_t k = 0; k < curves.knot_count; ++k)
                change = multiply_add(bends[k], greater(log - knots[k], 0.0f), change);
            return multiply_add(lifted, exponential(change), lesser(value, 0.0f) - curves.black);
        };

        const float* values = curves.values + curve * curves.size;
        float* results = curves.results + curve * curves.size;
        const int64_t left_over = curves.size % lane_count, whole = curves.size - left_over;
        for (int64_t i = 0; i < whole; i += lane_count) store(results + i, map(load(values + i)));
        float last[lane_count] = {};
        for (int64_t i = 0; i < left_over; ++i) last[i] = values[whole + i];
        store(last, map(load(last)));
        for (int64_t i = 0; i < left_over; ++i) results[whole + i] = last[i];
    }
}

}  // namespace chroma3d::tone_curve::CPU_PATH
