#pragma once

#include "../../native/cpu_path.h"
#include "kernels.h"

namespace chroma3d::training {

// Neither result depends on the number of threads.
void adam_step(const Adam& adam, CpuPath path, int threads);
double photometric_loss(const Loss& loss, CpuPath path, int threads);

}  // namespace chroma3d::training
