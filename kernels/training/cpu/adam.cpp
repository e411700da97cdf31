// Adam in one pass over the visible rows. Compiled once per CPU path.
#include "../../native/lanes.h"
#include "kernels.h"

namespace chroma3d::training::CPU_PATH {
namespace {

using namespace lanes;

KERNEL_INLINE void update(const Adam& adam, Lanes wanted, float* parameter, const float* gradient,
                          float* mean, float* variance) {
    const Lanes g = load(gradient), old_mean = load(mean), old_variance = load(variance);
    const Lanes m = multiply_add(adam.mean_rate, g - old_mean, old_mean);
    const Lanes v = multiply_add(adam.variance_rate, g * g - old_variance, old_variance);
    store(parameter, load(parameter) - (wanted & (adam.step_size * m / (square_root(v) + adam.eps))));
    store(mean, select(wanted, m, old_mean));
    store(variance, select(wanted, v, old_variance));
}

// One byte per number: -1 in visible rows. It writes up to seven bytes past `count`.
void spread_visibility(const Adam& adam, int64_t begin, int count, int8_t* wanted) {
    const int64_t row_size = adam.row_size;
    const bool* visible = adam.visible + begin / row_size;
    for (int64_t start = 0, end = row_size - begin % row_size; start < count; start = end, end += row_size) {
        const int64_t bytes = -int64_t(*visible++);
        int64_t i = start;
        do std::memcpy(wanted + i, &bytes, sizeof bytes);
        while ((i += sizeof bytes) < end && i < count);
    }
}

}  // namespace

void adam_update(const Adam& shared, int64_t begin) {
    const Adam adam = shared;  // a copy that the stores cannot alias
    const int count = adam.size - begin < adam_chunk ? int(adam.size - begin) : adam_chunk;
    int8_t wanted[adam_chunk + lane_count];
    if (adam.visible) spread_visibility(adam, begin, count, wanted);
    else std::memset(wanted, -1, sizeof wanted);

    // Listing the vectors with work first keeps unpredictable branches out of the loop that waits for memory.
    int starts[adam_chunk / lane_count], listed = 0;
    const int whole = count - count % lane_count;
    for (int i = 0; i < whole; i += lane_count) {
        uint64_t bytes;
        std::memcpy(&bytes, wanted + i, sizeof bytes);
        starts[listed] = i, listed += bytes != 0;
    }
    for (int k = 0; k < listed; ++k) {
        const int64_t i = begin + starts[k];
        update(adam, load_mask(wanted + starts[k]), adam.parameter + i, adam.gradient + i, adam.mean + i,
               adam.variance + i);
    }
    for (int k = whole; k < count; ++k) {
        const int64_t i = begin + k;
        float parameter[lane_count] = {adam.parameter[i]}, gradient[lane_count] = {adam.gradient[i]};
        float mean[lane_count] = {adam.mean[i]}, variance[lane_count] = {adam.variance[i]};
        update(adam, Lanes(wanted[k]) < 0, parameter, gradient, mean, variance);
        adam.parameter[i] = parameter[0], adam.mean[i] = mean[0], adam.variance[i] = variance[0];
    }
}

}  // namespace chroma3d::training::CPU_PATH
