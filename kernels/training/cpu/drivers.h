#pragma once

#include "../../native/cpu_path.h"
#include "kernels.h"

namespace chroma3d::training {

// No result depends on the number of threads.
void adam_step(const Adam& adam, CpuPath path, int threads);
double photometric_loss(const Loss& loss, CpuPath path, int threads);
void cover_forward(const float* rgb, const float* alpha, const uint8_t* behind, float* covered, int64_t count,
                   CpuPath path, int threads);
void cover_backward(const float* grad, const uint8_t* behind, float* alpha_grad, int64_t count, CpuPath path,
                    int threads);
void mix_forward(const Mixing& mixing, float* mixed, CpuPath path, int threads);
void mix_backward(const Mixing& mixing, const MixingGrads& grads, CpuPath path, int threads);

}  // namespace chroma3d::training
