# add_cpu_kernels(target SOURCES ... PER_PATH ...) compiles SOURCES for the baseline processor, and
# PER_PATH once for each path in cpu_path.h.

include(CheckCXXSourceCompiles)

# Asking the compiler, not the machine, keeps cross builds right. A universal macOS build is portable only.
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64) || defined(_M_ARM64EC)
  #error
  #endif
  int main() {}" CHROMA3D_X86)

if(MSVC)
  # In C++17 mode, MSVC otherwise refuses a lambda that uses a local constant without capturing it.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/Zc:lambda>)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
else()
  # Without -fno-trapping-math, GCC will not vectorize a loop that clamps. It changes no result.
  set(every_path_flags -fno-trapping-math)
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
endif()

function(add_cpu_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PER_PATH")
  add_library(${target}_baseline STATIC ${arg_SOURCES})
  target_link_libraries(${target}_baseline PUBLIC Threads::Threads)
  target_link_libraries(${target} PRIVATE ${target}_baseline)

  set(paths portable)
  if(CHROMA3D_X86)
    list(APPEND paths avx2 avx512)
    target_compile_definitions(${target}_baseline PRIVATE CHROMA3D_X86)
  endif()
  foreach(path IN LISTS paths)
    add_library(${target}_${path} OBJECT ${arg_PER_PATH})
    target_compile_definitions(${target}_${path} PRIVATE CPU_PATH=${path})
    target_compile_options(${target}_${path} PRIVATE ${every_path_flags} ${${path}_flags})
    target_link_libraries(${target}_baseline PRIVATE ${target}_${path})
  endforeach()
endfunction()
