// Slicing with CUDA, and the same threads run one by one on the CPU. threads.h gives the grids' layout.
#pragma once

#include <string>

#include "../problem.h"

namespace chroma3d::slicing::cuda {

// These queue their work on `stream`, a cudaStream_t of `device`, and do not wait for it.
void forward(const Forward& problem, int device, uintptr_t stream);
void backward(const Backward& problem, int device, uintptr_t stream);

// Why the kernels cannot run on the current device. Empty if they can.
std::string obstacle();

void forward_on_host(const Forward& problem);
void backward_on_host(const Backward& problem);

}  // namespace chroma3d::slicing::cuda
