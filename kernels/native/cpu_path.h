// The instruction sets that the CPU kernels are compiled for, and the choice among them at run time.
//
// A kernel's hot loops live in one source file that CMake compiles once per path, with that path's
// flags and with CPU_PATH set to its name (see simd.h). Nothing else gets those flags.
#pragma once

#include <string>
#include <vector>

namespace chroma3d {

enum class CpuPath { portable, avx2, avx512 };

// The names of the paths that this processor and operating system can run, fastest first.
const std::vector<std::string>& supported_cpu_paths();

// Throws std::invalid_argument unless `name` is a supported path.
CpuPath cpu_path_named(const std::string& name);

}  // namespace chroma3d

// The `symbol` defined in the namespace of `path`.
#ifdef CHROMA3D_X86
#define FOR_CPU_PATH(path, symbol)                          \
    ((path) == ::chroma3d::CpuPath::avx512 ? avx512::symbol \
     : (path) == ::chroma3d::CpuPath::avx2 ? avx2::symbol   \
                                           : portable::symbol)
#else
#define FOR_CPU_PATH(path, symbol) ((void)(path), portable::symbol)
#endif
