// What slicing means, for the CPU and CUDA kernels alike: sizes, pixel types and grid coordinates.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../native/inline.h"

namespace chroma3d::slicing {

enum class PixelType { uint8, uint16, float32 };

struct Shape {
    int batch, height, width;             // images [batch, height, width, 3]
    int channels, levels, rows, columns;  // grids [batch, channels = 12 or 1, levels, rows, columns]
};

// All arrays are contiguous. A result has 3 values per pixel for an affine grid, and 1 otherwise.
struct Forward {
    Shape shape;
    const float* grids;
    const void* images;
    PixelType image_type;
    void* results;
    PixelType result_type;
};

struct Backward {
    Shape shape;
    const float* grids;
    const void* images;
    PixelType image_type;
    const float* result_grads;
    float* grid_grads;   // zero on entry; null when not wanted
    float* image_grads;  // null when not wanted
};

constexpr int affine_channels = 12;
constexpr float guide_red = 0.299f, guide_green = 0.587f, guide_blue = 0.114f;

KERNEL_INLINE constexpr int result_channels(int channels) { return channels == affine_channels ? 3 : 1; }
KERNEL_INLINE int smaller(int a, int b) { return a < b ? a : b; }

// An axis of one vertex counts as one cell whose two ends are that vertex.
KERNEL_INLINE int cell_count(int vertices) { return vertices > 1 ? vertices - 1 : 1; }

// A position on one axis of the grid: `fraction` of the way from vertex `cell` to the next.
struct Place {
    int cell;
    float fraction;
};

// Vertices run from edge to edge of the image, and pixel centres are at +0.5.
KERNEL_INLINE float pixel_position(int pixel, int pixels, int vertices) {
    return (float(pixel) + 0.5f) * (float(vertices - 1) / float(pixels));
}

KERNEL_INLINE Place place_at(float position, int vertices) {
    const int cell = smaller(int(position), cell_count(vertices) - 1);
    return {cell, position - float(cell)};
}

// The first pixel whose centre lies in or after `cell`.
KERNEL_INLINE int first_pixel(int cell, int pixels, int vertices) {
    const int64_t cells = cell_count(vertices);
    return int((2 * int64_t(cell) * pixels + cells - 1) / (2 * cells));
}

// Clamps to 0..top, and sends NaN to 0.
KERNEL_INLINE float clamp_to(float value, float top) {
    value = value > 0.0f ? value : 0.0f;
    return value < top ? value : top;
}

KERNEL_INLINE float guide_of(float red, float green, float blue) {
    return guide_red * red + guide_green * green + guide_blue * blue;
}

KERNEL_INLINE float guide_position(float guide, int levels) {
    return clamp_to(guide * float(levels - 1), float(levels - 1));
}

// The derivative of guide_position.
KERNEL_INLINE float guide_slope(float guide, int levels) {
    return guide > 0.0f && guide < 1.0f ? float(levels - 1) : 0.0f;
}

template <class Pixel>
constexpr float white = float((1ull << 8 * sizeof(Pixel)) - 1);

template <class Pixel>
KERNEL_INLINE float to_unit(Pixel value) {
    if constexpr (std::is_same_v<Pixel, float>) return value;
    else return float(value) * (1.0f / white<Pixel>);
}

// Integers are rounded and clamped; floats are left as they are.
template <class Pixel>
KERNEL_INLINE Pixel from_unit(float value) {
    if constexpr (std::is_same_v<Pixel, float>) return value;
    else return Pixel(int(clamp_to(value * white<Pixel> + 0.5f, white<Pixel>)));
}

// Calls `function` with a value of the C++ type that `type` names.
template <class Function>
static void with_pixel_type(PixelType type, Function function) {
    if (type == PixelType::uint8) function(uint8_t{});
    else if (type == PixelType::uint16) function(uint16_t{});
    else function(float{});
}

}  // namespace chroma3d::slicing
