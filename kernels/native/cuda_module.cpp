// The Python module chroma3d.kernels._cuda. It is built only where nvcc works.
#include "../slicing/bindings.h"
#include "../slicing/cuda/kernels.h"

using namespace chroma3d;

NB_MODULE(_cuda, module) {
    module.def("obstacle", slicing::cuda::obstacle);
    slicing::bind(module, slicing::cuda::forward, slicing::cuda::backward);
}
