// Cuts the kernels' work into tasks.
#include "drivers.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "../../native/team.h"

namespace chroma3d::training {

void adam_step(const Adam& adam, CpuPath path, int threads) {
    constexpr int64_t task_size = 4 * adam_chunk;
    run_tasks(divide_up(adam.size, task_size), threads, [&](int64_t task) {
        const int64_t end = std::min(adam.size, (task + 1) * task_size);
        for (int64_t begin = task * task_size; begin < end; begin += adam_chunk)
            FOR_CPU_PATH(path, adam_update)(adam, begin);
    });
}

double photometric_loss(const Loss& loss, CpuPath path, int threads) {
    const int64_t columns = divide_up(loss.width, loss_patch_width);
    std::vector<double> shares(columns * divide_up(loss.height, loss_patch_height));
    run_tasks(shares.size(), threads, [&](int64_t patch) {
        const int left = int(patch % columns) * loss_patch_width,
                  top = int(patch / columns) * loss_patch_height;
        shares[patch] = FOR_CPU_PATH(path, patch_loss)(loss, left, top);
    });
    return std::accumulate(shares.begin(), shares.end(), 0.0);
}

constexpr int64_t cover_chunk = 16384;  // pixels

void cover_forward(const float* rgb, const float* alpha, const uint8_t* behind, float* covered, int64_t count,
                   CpuPath path, int threads) {
    run_tasks(divide_up(count, cover_chunk), threads, [&](int64_t chunk) {
        const int64_t at = chunk * cover_chunk, size = std::min(cover_chunk, count - at);
        FOR_CPU_PATH(path, cover_forward)(rgb + 3 * at, alpha + at, behind + 3 * at, covered + 3 * at, size);
    });
}

void cover_backward(const float* grad, const uint8_t* behind, float* alpha_grad, int64_t count, CpuPath path,
                    int threads) {
    run_tasks(divide_up(count, cover_chunk), threads, [&](int64_t chunk) {
        const int64_t at = chunk * cover_chunk, size = std::min(cover_chunk, count - at);
        FOR_CPU_PATH(path, cover_backward)(grad + 3 * at, behind + 3 * at, alpha_grad + at, size);
    });
}

void mix_forward(const Mixing& mixing, float* mixed, CpuPath path, int threads) {
    run_tasks(divide_up(mixing.count, mixing_chunk), threads,
              [&](int64_t chunk) { FOR_CPU_PATH(path, mix_forward)(mixing, chunk * mixing_chunk, mixed); });
}

void mix_backward(const Mixing& mixing, const MixingGrads& grads, CpuPath path, int threads) {
    const int64_t chunks = divide_up(mixing.count, mixing_chunk), size = 3 * (4 + mixing.feature_count);
    std::vector<float> shares(chunks * size);
    run_tasks(chunks, threads, [&](int64_t chunk) {
        FOR_CPU_PATH(path, mix_backward)(mixing, chunk * mixing_chunk, grads, &shares[chunk * size]);
    });
    for (int64_t i = 0; grads.matrix && i < size; ++i) {
        double total = 0;
        for (int64_t chunk = 0; chunk < chunks; ++chunk) total += shares[chunk * size + i];
        grads.matrix[i] = float(total);
    }
}

}  // namespace chroma3d::training
