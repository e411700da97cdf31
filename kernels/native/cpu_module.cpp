// The Python module chroma3d.kernels._cpu.
#include <nanobind/stl/vector.h>

#include "../rasterize/bindings.h"
#include "../sift/bindings.h"
#include "../slicing/bindings.h"
#include "../slicing/cpu/strips.h"
#include "../slicing/cuda/kernels.h"
#include "../tone_curve/bindings.h"
#include "../training/bindings.h"
#include "cuda_build.h"

using namespace chroma3d;

NB_MODULE(_cpu, module) {
    module.def("supported_paths", supported_cpu_paths);
    slicing::bind(
        module,
        +[](const slicing::Forward& problem, std::string path, int threads) {
            slicing::cpu_forward(problem, cpu_path_named(path), threads);
        },
        +[](const slicing::Backward& problem, std::string path, int threads) {
            slicing::cpu_backward(problem, cpu_path_named(path), threads);
        });
    rasterize::bind(module);
    training::bind(module);
    sift::bind(module);
    tone_curve::bind(module);

    module.attr("CUDA_BUILT") = cuda_built;
    module.attr("CUDA_BUILD_NOTE") = cuda_build_note;
    auto cuda_on_host = module.def_submodule("cuda_on_host");
    slicing::bind(cuda_on_host, slicing::cuda::forward_on_host, slicing::cuda::backward_on_host);
}
