// The Python side of SIFT. Arrays arrive as addresses, or 0; interface.py checks them and keeps them alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "cpu/detector.h"

namespace chroma3d::sift {

inline void bind(nanobind::module_& module) {
    module.def(
        "detect_sift",
        [](uintptr_t grey, uintptr_t valid, int width, int height, float min_contrast, float turns,
           int capacity, uintptr_t keypoints, uintptr_t descriptors, const std::string& path) {
            return detect({reinterpret_cast<const uint8_t*>(grey), reinterpret_cast<const bool*>(valid),
                           width, height, min_contrast, turns, capacity, reinterpret_cast<float*>(keypoints),
                           reinterpret_cast<float*>(descriptors)},
                          cpu_path_named(path));
        },
        nanobind::call_guard<nanobind::gil_scoped_release>());
}

}  // namespace chroma3d::sift
