// Threading for every CPU kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <vector>

namespace chroma3d {

// Runs tasks 0..count-1 on up to `threads` threads, the caller's among them.
//
// Each thread calls `make_worker()` once, so the worker can own scratch memory, and then calls
// `worker(task)` for as long as tasks are left. Which thread gets which task varies: a kernel is
// deterministic if no two tasks write to the same memory. Exceptions reach the caller.
template <class MakeWorker>
void parallel_for(int64_t count, int threads, MakeWorker make_worker) {
    std::atomic<int64_t> next{0};
    const auto drain = [&] {
        auto worker = make_worker();
        for (int64_t task = next++; task < count; task = next++) worker(task);
    };
    std::vector<std::future<void>> helpers;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i)
        helpers.push_back(std::async(std::launch::async, drain));
    drain();
    for (auto& helper : helpers) helper.get();
}

}  // namespace chroma3d
