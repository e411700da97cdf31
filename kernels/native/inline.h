// How small functions are declared when several instruction sets, or CUDA, compile them.
//
// The linker keeps one copy of an ordinary inline function, and it could keep the AVX-512 copy for
// everyone. So whatever a per-path source includes must be `static`, or in the path's namespace.
// For the same reason those sources use no templates from the standard library that generate code.
#pragma once

#if defined(__CUDACC__)
#define KERNEL_INLINE static __host__ __device__ __forceinline__
#define KERNEL_UNROLL _Pragma("unroll")
#elif defined(_MSC_VER)
#define KERNEL_INLINE static __forceinline
#define KERNEL_UNROLL
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
#define KERNEL_UNROLL
#endif
