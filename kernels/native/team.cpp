#include "team.h"

#include "parallel.h"

#ifdef CHROMA3D_X86
#include <xmmintrin.h>
#endif
#ifndef _WIN32
#include <dlfcn.h>
#endif

namespace chroma3d {
namespace {

using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Looked up, not linked: a second OpenMP runtime in the process would bring its own workers.
OpenMpParallel loaded_openmp() {
#ifdef _WIN32
    return nullptr;
#else
    static const auto found = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    return found;
#endif
}

struct Queue {
    const int64_t count;
    const std::function<void(int64_t)>& task;
    std::atomic<int64_t> next{0};
};

void drain(void* data) {
    Queue& queue = *static_cast<Queue*>(data);
#ifdef CHROMA3D_X86
    constexpr unsigned flush_denormals = 0x8040;
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | flush_denormals);
#endif
    for (int64_t index = queue.next++; index < queue.count; index = queue.next++) queue.task(index);
#ifdef CHROMA3D_X86
    _mm_setcsr(mode);
#endif
}

}  // namespace

void run_tasks(int64_t count, int threads, const std::function<void(int64_t)>& task) {
    Queue queue{count, task};
    if (count <= 1 || threads <= 1) return drain(&queue);
    // Always the whole team: asking for a smaller one would end the spare workers.
    if (const OpenMpParallel parallel = loaded_openmp()) return parallel(drain, &queue, threads, 0);
    parallel_for(std::min<int64_t>(count, threads), threads, [&] { return [&](int64_t) { drain(&queue); }; });
}

}  // namespace chroma3d
