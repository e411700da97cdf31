// Slicing on the CPU. Results depend on the path, but not on the number of threads.
#pragma once

#include "../../native/cpu_path.h"
#include "../problem.h"

namespace chroma3d::slicing {

void cpu_forward(const Forward& problem, CpuPath path, int threads);
void cpu_backward(const Backward& problem, CpuPath path, int threads);

}  // namespace chroma3d::slicing
