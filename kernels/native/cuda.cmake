# Decides whether the CUDA kernels are built. Sets `cuda_built`, and writes the outcome and its
# reason to cuda_build.h, for `doctor` to show.
#
# The environment variable CHROMA3D_CUDA is `auto` (the default), `off`, or `required`, which turns
# a missing or unusable nvcc into an error. CUDACXX names a compiler and CUDAARCHS the GPUs.

include(CheckLanguage)
include(CheckSourceCompiles)

set(cuda_mode "$ENV{CHROMA3D_CUDA}")
if(NOT cuda_mode MATCHES "^(|auto|off|required)$")
  message(FATAL_ERROR "CHROMA3D_CUDA must be auto, off or required, not '${cuda_mode}'")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES all-major)
endif()

# A failure is not remembered, so that installing the toolkit and building again is enough.
if(NOT EXISTS "${CMAKE_CUDA_COMPILER}")
  unset(CMAKE_CUDA_COMPILER CACHE)
endif()
if(NOT nvcc_compiles_kernels)
  unset(nvcc_compiles_kernels CACHE)
endif()

set(cuda_built false)
find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin NO_CACHE)
if(cuda_mode STREQUAL "off")
  set(cuda_build_note "CHROMA3D_CUDA was off at install time")
elseif(NOT nvcc)
  set(cuda_build_note "nvcc was not found at install time")
else()
  if(NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} "${nvcc}")
  endif()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    # A toolkit can pass CMake's own check and yet fail on C++17, the standard library or the chosen GPUs.
    check_source_compiles(CUDA "
      #include <string>
      namespace a::b { __global__ void kernel() { if constexpr (true) __syncwarp(); } }
      int main() { a::b::kernel<<<1, 1>>>(); return int(std::string().size()); }" nvcc_compiles_kernels)
  endif()
  if(CMAKE_CUDA_COMPILER AND nvcc_compiles_kernels)
    set(cuda_built true)
    set(cuda_build_note "compiled by nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
  else()
    set(cuda_build_note "${nvcc} could not compile a test program at install time")
  endif()
endif()

if(cuda_mode STREQUAL "required" AND NOT cuda_built)
  message(FATAL_ERROR "CHROMA3D_CUDA is required, but ${cuda_build_note}")
endif()
message(STATUS "CUDA kernels: ${cuda_build_note}")
file(CONFIGURE OUTPUT cuda_build.h CONTENT [[
constexpr bool cuda_built = @cuda_built@;
constexpr const char* cuda_build_note = R"note(@cuda_build_note@)note";
]] @ONLY)
