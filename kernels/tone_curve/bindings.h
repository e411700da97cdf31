// The Python side of the tone curves. Arrays arrive as addresses; interface.py checks them and keeps them
// alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include "../native/cpu_path.h"
#include "curves.h"

namespace chroma3d::tone_curve {

inline void bind(nanobind::module_& module) {
    module.def(
        "apply_tone_curves",
        [](std::array<uintptr_t, 4> arrays, std::array<int64_t, 3> sizes, float black,
           const std::string& name) {
            const auto at = [&](int k) { return reinterpret_cast<float*>(arrays[k]); };
            const CpuPath path = cpu_path_named(name);
            FOR_CPU_PATH(path, apply)({at(0), at(1), at(2), at(3), sizes[0], sizes[1], sizes[2], black});
        },
        nanobind::call_guard<nanobind::gil_scoped_release>());
}

}  // namespace chroma3d::tone_curve
