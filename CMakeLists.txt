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

nanobind_add_module(_cpu kernels/native/cpu_module.cpp)
add_cpu_kernels(_cpu
  SOURCES kernels/native/cpu_path.cpp kernels/slicing/cpu/strips.cpp
  PER_PATH kernels/slicing/cpu/rows.cpp)
install(TARGETS _cpu LIBRARY DESTINATION chroma3d/kernels)
