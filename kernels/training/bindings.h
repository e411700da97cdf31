// The Python functions for training. Arrays arrive as addresses, or 0; the callers check them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include "cpu/drivers.h"

namespace chroma3d::training {

inline void bind(nanobind::module_& module) {
    using WithoutGil = nanobind::call_guard<nanobind::gil_scoped_release>;
    static constexpr auto at = [](uintptr_t address) { return reinterpret_cast<float*>(address); };

    module.def(
        "adam_step",
        [](uintptr_t parameter, uintptr_t gradient, uintptr_t mean, uintptr_t variance, uintptr_t visible,
           int64_t size, int64_t row_size, float mean_rate, float variance_rate, float step_size, float eps,
           const std::string& path, int threads) {
            adam_step({at(parameter), at(gradient), at(mean), at(variance), reinterpret_cast<bool*>(visible),
                       size, row_size, mean_rate, variance_rate, step_size, eps},
                      cpu_path_named(path), threads);
        },
        WithoutGil());
    module.def(
        "photometric_loss",
        [](uintptr_t rendered, uintptr_t target, uintptr_t weight, uintptr_t gradient, int width, int height,
           float ssim_share, const std::string& path, int threads) {
            return photometric_loss(
                {at(rendered), at(target), at(weight), at(gradient), width, height, ssim_share},
                cpu_path_named(path), threads);
        },
        WithoutGil());

    static constexpr auto bytes_at = [](uintptr_t address) { return reinterpret_cast<uint8_t*>(address); };
    module.def(
        "cover_forward",
        [](std::array<uintptr_t, 4> a, int64_t count, const std::string& path, int threads) {
            cover_forward(at(a[0]), at(a[1]), bytes_at(a[2]), at(a[3]), count, cpu_path_named(path), threads);
        },
        WithoutGil());
    module.def(
        "cover_backward",
        [](std::array<uintptr_t, 3> a, int64_t count, const std::string& path, int threads) {
            cover_backward(at(a[0]), bytes_at(a[1]), at(a[2]), count, cpu_path_named(path), threads);
        },
        WithoutGil());

    using Problem = std::array<uintptr_t, 5>;  // the fields of Mixing
    static constexpr auto mixing = [](Problem p) {
        return Mixing{at(p[0]), at(p[1]), at(p[2]), int64_t(p[3]), int(p[4])};
    };
    module.def(
        "mix_forward",
        [](Problem problem, uintptr_t mixed, const std::string& path, int threads) {
            mix_forward(mixing(problem), at(mixed), cpu_path_named(path), threads);
        },
        WithoutGil());
    module.def(
        "mix_backward",
        [](Problem problem, std::array<uintptr_t, 4> g, const std::string& path, int threads) {
            mix_backward(mixing(problem), {at(g[0]), at(g[1]), at(g[2]), at(g[3])}, cpu_path_named(path),
                         threads);
        },
        WithoutGil());
}

}  // namespace chroma3d::training
