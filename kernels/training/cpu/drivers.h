#pragma once

#include "../../native/cpu_path.h"
#include "kernels.h"

namespace chroma3d::training {

// No result depends on the number of threads.
void adam_step(const Adam& adam, CpuPath path, int threads);
double photometric_loss(const Loss& loss, CpuPath path, int threads);
void mix_forward(const Mixing& mixing, float* mixed, CpuPath path, int threads);
void mix_backward(const Mixing& mixing, const MixingGrads& grads, CpuPath path, int threads);

}  // namespace chroma3d::training
