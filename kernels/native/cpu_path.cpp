#include "cpu_path.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#if defined(CHROMA3D_X86) && defined(_MSC_VER)
#include <immintrin.h>
#include <intrin.h>
#endif

namespace chroma3d {
namespace {

struct Features {
    bool avx2 = false;    // with FMA
    bool avx512 = false;  // F, DQ, BW and VL: Skylake servers, Zen 4 and later
};

Features detect_features() {
#if !defined(CHROMA3D_X86)
    return {};
#elif defined(_MSC_VER)
    const auto has = [](uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; };
    int highest[4], basic[4], extended[4];
    __cpuid(highest, 0);
    __cpuid(basic, 1);
    constexpr uint32_t fma_osxsave_avx = 1u << 12 | 1u << 27 | 1u << 28;
    if (highest[0] < 7 || !has(uint32_t(basic[2]), fma_osxsave_avx)) return {};
    __cpuidex(extended, 7, 0);
    const uint64_t saved_registers = _xgetbv(0);
    constexpr uint32_t f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    return {has(saved_registers, 0x06) && has(uint32_t(extended[1]), 1u << 5),
            has(saved_registers, 0xe6) && has(uint32_t(extended[1]), f_dq_bw_vl)};
#else
    return {__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
            __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")};
#endif
}

}  // namespace

const std::vector<std::string>& supported_cpu_paths() {
    static const std::vector<std::string> names = [] {
        const Features features = detect_features();
        std::vector<std::string> found;
        if (features.avx2 && features.avx512) found.push_back("avx512");
        if (features.avx2) found.push_back("avx2");
        found.push_back("portable");
        return found;
    }();
    return names;
}

CpuPath cpu_path_named(const std::string& name) {
    const auto& names = supported_cpu_paths();
    if (std::find(names.begin(), names.end(), name) == names.end())
        throw std::invalid_argument("this processor cannot run the CPU path '" + name + "'");
    return name == "avx512" ? CpuPath::avx512 : name == "avx2" ? CpuPath::avx2 : CpuPath::portable;
}

}  // namespace chroma3d
