// Threading for kernels that run between torch's own operations, many times a second.
//
// After each of its operations, torch's OpenMP workers spin for a while, and would fight any other
// threads for the cores. So where torch has loaded an OpenMP runtime with GNU's interface, tasks run
// on those same workers. Elsewhere they run as in parallel.h.
#pragma once

#include <cstdint>
#include <functional>

namespace chroma3d {

// Calls task(0..count-1) on up to `threads` threads, in no fixed order. Tasks must not throw.
// On x86 they run with denormal numbers flushed to zero, because those are slow there.
void run_tasks(int64_t count, int threads, const std::function<void(int64_t)>& task);

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace chroma3d
