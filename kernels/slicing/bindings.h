// Builds slicing problems from Python arguments, for the CPU and CUDA modules alike.
//
// Arrays arrive as addresses, which is what numpy arrays and torch tensors on any device have in
// common. The Python side (problem.py) checks shapes, types and layout, and keeps the arrays alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <stdexcept>

#include "problem.h"

namespace chroma3d::slicing {

inline PixelType pixel_type_named(const std::string& name) {
    if (name == "uint8") return PixelType::uint8;
    if (name == "uint16") return PixelType::uint16;
    if (name == "float32") return PixelType::float32;
    throw std::invalid_argument("no slicing kernel for pixels of type " + name);
}

// Defines `slice_forward` and `slice_backward`. Arguments after the problem's own go to the kernel.
template <class... Extra>
void bind(nanobind::module_& module, void (*forward)(const Forward&, Extra...),
          void (*backward)(const Backward&, Extra...)) {
    using Sizes = std::array<int, 7>;
    using Name = const std::string&;
    using WithoutGil = nanobind::call_guard<nanobind::gil_scoped_release>;
    static constexpr auto shape = [](const Sizes& n) {
        return Shape{n[0], n[1], n[2], n[3], n[4], n[5], n[6]};
    };
    static constexpr auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
    static constexpr auto pixels = [](uintptr_t address) { return reinterpret_cast<void*>(address); };

    module.def(
        "slice_forward",
        [forward](Sizes sizes, uintptr_t grids, uintptr_t images, Name image_type, uintptr_t results,
                  Name result_type, Extra... extra) {
            forward({shape(sizes), floats(grids), pixels(images), pixel_type_named(image_type),
                     pixels(results), pixel_type_named(result_type)},
                    extra...);
        },
        WithoutGil());
    module.def(
        "slice_backward",
        [backward](Sizes sizes, uintptr_t grids, uintptr_t images, Name image_type, uintptr_t result_grads,
                   uintptr_t grid_grads, uintptr_t image_grads, Extra... extra) {
            backward({shape(sizes), floats(grids), pixels(images), pixel_type_named(image_type),
                      floats(result_grads), floats(grid_grads), floats(image_grads)},
                     extra...);
        },
        WithoutGil());
}

}  // namespace chroma3d::slicing
