// The Python module chroma3d.kernels._cpu.
#include <nanobind/stl/vector.h>

#include "../slicing/bindings.h"
#include "../slicing/cpu/strips.h"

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
}
