// The work of one CUDA thread, and how a batch is dealt out to threads.
//
// kernels.cu launches these functions on a GPU; on_host.cpp calls them in loops, so that they are
// tested on any machine. Grids are stored [batch, rows, columns, levels, channels] here: the two
// levels of a corner are adjacent, and a matrix is three 16-byte loads.
#pragma once

#include "../problem.h"

namespace chroma3d::slicing::cuda {

constexpr int warp_size = 32;
constexpr int block_warps = 8;
constexpr int block_size = warp_size * block_warps;
constexpr int tile_pixels = 2048;

KERNEL_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <int C>
struct alignas(C == affine_channels ? 16 : 4) Vertex {
    float values[C];
};

// The index of level 0 at corner 0..3 of a cell. Bit 0 of `corner` is right, bit 1 is down.
KERNEL_INLINE int64_t corner_index(const Shape& shape, int image, int cell_y, int cell_x, int corner) {
    const int row = smaller(cell_y + corner / 2, shape.rows - 1);
    const int column = smaller(cell_x + corner % 2, shape.columns - 1);
    return int64_t(image) * (shape.rows * shape.columns * shape.levels) +
           (row * shape.columns + column) * shape.levels;
}

KERNEL_INLINE float corner_weight(float y_fraction, float x_fraction, int corner) {
    return (corner / 2 ? y_fraction : 1.0f - y_fraction) * (corner % 2 ? x_fraction : 1.0f - x_fraction);
}

KERNEL_INLINE int64_t pixel_index(const Shape& shape, int image, int y, int x) {
    return (int64_t(image) * shape.height + y) * shape.width + x;
}

// (red, green, blue, 1), ready for a 3x4 matrix.
struct Colour {
    float values[4];
    float guide;
};

template <class Pixel>
KERNEL_INLINE Colour colour_at(const void* images, int64_t index) {
    const Pixel* pixel = static_cast<const Pixel*>(images) + 3 * index;
    const float red = to_unit(pixel[0]), green = to_unit(pixel[1]), blue = to_unit(pixel[2]);
    return {{red, green, blue, 1.0f}, guide_of(red, green, blue)};
}

// Every thread takes the same branch on a pixel type, so it costs next to nothing.
KERNEL_INLINE Colour read_colour(const void* images, PixelType type, int64_t index) {
    if (type == PixelType::uint8) return colour_at<uint8_t>(images, index);
    if (type == PixelType::uint16) return colour_at<uint16_t>(images, index);
    return colour_at<float>(images, index);
}

KERNEL_INLINE void write_value(void* results, PixelType type, int64_t index, float value) {
    if (type == PixelType::uint8) static_cast<uint8_t*>(results)[index] = from_unit<uint8_t>(value);
    else if (type == PixelType::uint16) static_cast<uint16_t*>(results)[index] = from_unit<uint16_t>(value);
    else static_cast<float*>(results)[index] = value;
}

// Channel c of a grid adds `value * factor` to one output.
template <int C>
KERNEL_INLINE float factor(const Colour& colour, int c) {
    return C == affine_channels ? colour.values[c % 4] : 1.0f;
}
KERNEL_INLINE constexpr int output_of(int c) { return c / 4; }

// ---- A thread per pixel: the result, and the image's gradient. A warp takes 32 pixels of a row.

KERNEL_INLINE int64_t pixel_blocks(const Shape& shape) {
    return shape.batch * divide_up(shape.height, block_warps) * divide_up(shape.width, warp_size);
}

struct Sample {
    int image, y, x;
};

// False if the thread lies outside its image.
KERNEL_INLINE bool find_pixel(const Shape& shape, int block, int thread, Sample& at) {
    const int across = int(divide_up(shape.width, warp_size)),
              down = int(divide_up(shape.height, block_warps));
    at.image = block / across / down;
    at.y = block / across % down * block_warps + thread / warp_size;
    at.x = block % across * warp_size + thread % warp_size;
    return at.y < shape.height && at.x < shape.width;
}

// The grid at a pixel, and how much it rises per level there.
template <int C>
struct Slice {
    float values[C], rises[C];
};

template <int C>
KERNEL_INLINE Slice<C> slice(const Shape& shape, const float* grids, Sample at, float guide) {
    const Place x = place_at(pixel_position(at.x, shape.width, shape.columns), shape.columns);
    const Place y = place_at(pixel_position(at.y, shape.height, shape.rows), shape.rows);
    const Place z = place_at(guide_position(guide, shape.levels), shape.levels);
    float below[C] = {}, above[C] = {};
    KERNEL_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
        const auto* levels =
            reinterpret_cast<const Vertex<C>*>(grids) + corner_index(shape, at.image, y.cell, x.cell, corner);
        const Vertex<C> lower = levels[z.cell], upper = levels[smaller(z.cell + 1, shape.levels - 1)];
        const float weight = corner_weight(y.fraction, x.fraction, corner);
        KERNEL_UNROLL
        for (int c = 0; c < C; ++c) {
            below[c] += weight * lower.values[c];
            above[c] += weight * upper.values[c];
        }
    }
    Slice<C> result;
    KERNEL_UNROLL
    for (int c = 0; c < C; ++c) {
        result.rises[c] = above[c] - below[c];
        result.values[c] = below[c] + z.fraction * result.rises[c];
    }
    return result;
}

template <int C>
KERNEL_INLINE void forward_thread(const Forward& problem, int block, int thread) {
    constexpr int outputs = result_channels(C);
    Sample at;
    if (!find_pixel(problem.shape, block, thread, at)) return;
    const int64_t index = pixel_index(problem.shape, at.image, at.y, at.x);
    const Colour colour = read_colour(problem.images, problem.image_type, index);
    const Slice<C> local = slice<C>(problem.shape, problem.grids, at, colour.guide);
    float result[outputs] = {};
    KERNEL_UNROLL
    for (int c = 0; c < C; ++c) result[output_of(c)] += local.values[c] * factor<C>(colour, c);
    KERNEL_UNROLL
    for (int o = 0; o < outputs; ++o)
        write_value(problem.results, problem.result_type, outputs * index + o, result[o]);
}

// A colour acts on its result twice: through the matrix, and by moving the guide.
template <int C>
KERNEL_INLINE void image_grad_thread(const Backward& problem, int block, int thread) {
    Sample at;
    if (!find_pixel(problem.shape, block, thread, at)) return;
    const int64_t index = pixel_index(problem.shape, at.image, at.y, at.x);
    const Colour colour = read_colour(problem.images, problem.image_type, index);
    const Slice<C> local = slice<C>(problem.shape, problem.grids, at, colour.guide);
    float through_matrix[4] = {}, per_level = 0.0f;
    KERNEL_UNROLL
    for (int c = 0; c < C; ++c) {
        const float grad = problem.result_grads[result_channels(C) * index + output_of(c)];
        per_level += grad * local.rises[c] * factor<C>(colour, c);
        if (C == affine_channels) through_matrix[c % 4] += grad * local.values[c];
    }
    const float per_guide = per_level * guide_slope(colour.guide, problem.shape.levels);
    problem.image_grads[3 * index] = through_matrix[0] + guide_red * per_guide;
    problem.image_grads[3 * index + 1] = through_matrix[1] + guide_green * per_guide;
    problem.image_grads[3 * index + 2] = through_matrix[2] + guide_blue * per_guide;
}

// ---- A warp per tile and level: the grid's gradient.
//
// A tile is a band of rows within one cell, so on one level all its pixels feed the same four
// vertices. Lanes sum those in registers, and the warp makes one atomic addition per number, where
// a thread per pixel would make thousands. The warps of a block share a tile, and so its cache lines.

KERNEL_INLINE int tiles_per_cell(const Shape& shape) {
    const int64_t height = divide_up(shape.height, cell_count(shape.rows));
    const int64_t wanted = divide_up(height * divide_up(shape.width, cell_count(shape.columns)), tile_pixels);
    return int(wanted < height ? wanted : height);
}

KERNEL_INLINE int64_t tile_warps(const Shape& shape) {
    const int64_t cells = cell_count(shape.rows) * cell_count(shape.columns);
    return shape.batch * cells * tiles_per_cell(shape) * shape.levels;
}

struct Tile {
    int image, cell_y, cell_x, level;
    int top, bottom, left, width;
};

KERNEL_INLINE int take_digit(int64_t& number, int base) {
    const int digit = int(number % base);
    number /= base;
    return digit;
}

KERNEL_INLINE Tile find_tile(const Shape& shape, int64_t warp) {
    const int bands = tiles_per_cell(shape);
    Tile tile;
    tile.level = take_digit(warp, shape.levels);
    const int64_t band = take_digit(warp, bands);
    tile.cell_x = take_digit(warp, cell_count(shape.columns));
    tile.cell_y = take_digit(warp, cell_count(shape.rows));
    tile.image = int(warp);
    const int top = first_pixel(tile.cell_y, shape.height, shape.rows);
    const int height = first_pixel(tile.cell_y + 1, shape.height, shape.rows) - top;
    tile.top = top + int(band * height / bands);
    tile.bottom = top + int((band + 1) * height / bands);
    tile.left = first_pixel(tile.cell_x, shape.width, shape.columns);
    tile.width = first_pixel(tile.cell_x + 1, shape.width, shape.columns) - tile.left;
    return tile;
}

// Adds every 32nd pixel of the tile to `sums`, [corner][channel]. False if none was near the level.
template <int C>
KERNEL_INLINE bool sum_lane(const Backward& problem, const Tile& tile, int lane, float (&sums)[4][C]) {
    if (tile.width == 0) return false;
    const Shape& shape = problem.shape;
    const int y_step = warp_size / tile.width, x_step = warp_size % tile.width;
    bool touched = false;
    for (int y = tile.top + lane / tile.width, x = lane % tile.width; y < tile.bottom;) {
        const int64_t index = pixel_index(shape, tile.image, y, tile.left + x);
        const Colour colour = read_colour(problem.images, problem.image_type, index);
        const float distance = guide_position(colour.guide, shape.levels) - float(tile.level);
        const float level_weight = 1.0f - (distance < 0.0f ? -distance : distance);
        if (level_weight > 0.0f) {
            touched = true;
            const float y_fraction = pixel_position(y, shape.height, shape.rows) - float(tile.cell_y);
            const float x_fraction =
                pixel_position(tile.left + x, shape.width, shape.columns) - float(tile.cell_x);
            KERNEL_UNROLL
            for (int c = 0; c < C; ++c) {
                const float grad = problem.result_grads[result_channels(C) * index + output_of(c)];
                const float term = level_weight * grad * factor<C>(colour, c);
                KERNEL_UNROLL
                for (int corner = 0; corner < 4; ++corner)
                    sums[corner][c] += term * corner_weight(y_fraction, x_fraction, corner);
            }
        }
        x += x_step, y += y_step;
        if (x >= tile.width) x -= tile.width, ++y;
    }
    return touched;
}

// Where the sums of one corner belong.
KERNEL_INLINE float* corner_grad(const Backward& problem, const Tile& tile, int corner) {
    const int64_t vertex =
        corner_index(problem.shape, tile.image, tile.cell_y, tile.cell_x, corner) + tile.level;
    return problem.grid_grads + vertex * problem.shape.channels;
}

}  // namespace chroma3d::slicing::cuda
