cmake_minimum_required(VERSION 3.24)
project(chroma3d LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

include(kernels/native/cpu.cmake)
include(kernels/native/cuda.cmake)

nanobind_add_module(_cpu kernels/native/cpu_module.cpp)
add_cpu_kernels(_cpu
  SOURCES kernels/native/cpu_path.cpp kernels/slicing/cpu/strips.cpp kernels/slicing/cuda/on_host.cpp
          kernels/native/team.cpp kernels/rasterize/cpu/frame.cpp kernels/rasterize/cpu/tiling.cpp
          kernels/training/cpu/drivers.cpp kernels/sift/cpu/detector.cpp
  PER_PATH kernels/slicing/cpu/rows.cpp kernels/rasterize/cpu/project.cpp kernels/rasterize/cpu/blend.cpp
           kernels/training/cpu/adam.cpp kernels/training/cpu/blend.cpp kernels/training/cpu/loss.cpp
           kernels/training/cpu/update.cpp kernels/sift/cpu/scale_space.cpp kernels/sift/cpu/describe.cpp
           kernels/tone_curve/curves.cpp)
target_include_directories(_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
install(TARGETS _cpu LIBRARY DESTINATION chroma3d/kernels)

if(cuda_built)
  nanobind_add_module(_cuda kernels/native/cuda_module.cpp)
  add_library(_cuda_kernels STATIC kernels/slicing/cuda/kernels.cu)
  target_link_libraries(_cuda PRIVATE _cuda_kernels)
  install(TARGETS _cuda LIBRARY DESTINATION chroma3d/kernels)
endif()
