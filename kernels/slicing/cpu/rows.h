// The interface between the CPU driver (strips.cpp) and the hot loops (rows.cpp).
//
// All pixels of an image row lie between the same two rows of the grid, so the grid is interpolated
// along y once per row, into a table. A table holds one entry per cell along x and vertex along the
// guide. An entry holds the value at the cell's left end, then the step to its right end:
//
//   affine grid      [4 matrix columns][cells][levels][left R G B 0, step R G B 0]
//   confidence grid  [cells][levels][left, step]
//
// A grid of one level is stored with two, so that every pixel has a level above it.
#pragma once

#include "../problem.h"

namespace chroma3d::slicing {

constexpr int affine_entry = 8, confidence_entry = 2;  // floats

// Consecutive rows of one image, all between the same two rows of the grid.
struct Strip {
    int image, cell, begin, end;
};

KERNEL_INLINE float y_fraction(const Shape& shape, const Strip& strip, int y) {
    return pixel_position(y, shape.height, shape.rows) - float(strip.cell);
}

KERNEL_INLINE int64_t row_start(const Shape& shape, const Strip& strip, int y) {
    return (int64_t(strip.image) * shape.height + y) * shape.width;
}

// What one thread needs for a strip. Each table has `table_size` floats.
struct Workspace {
    int table_size;
    const int32_t* x_entries;       // [width] the entry of level 0 in each pixel's cell
    const float* x_fractions;       // [width]
    const float *top, *bottom;      // the two rows of the grid, as tables
    float* table;                   // scratch: the grid at the current row
    float* table_grad;              // scratch
    float *top_grad, *bottom_grad;  // added to
};

constexpr int chunk_size = 256;  // pixels

// Up to chunk_size pixels of one row, each placed in the row's table.
struct Chunk {
    int count;
    const float* x_fractions;
    alignas(64) float rgb[3 * chunk_size];
    alignas(64) int32_t entries[chunk_size];  // the entry just below the pixel's guide
    alignas(64) float z_fractions[chunk_size];
};

struct RowKernels {
    void (*forward)(const Forward&, const Strip&, const Workspace&);
    void (*backward)(const Backward&, const Strip&, const Workspace&);
};

namespace portable {
extern const RowKernels row_kernels;
}
namespace avx2 {
extern const RowKernels row_kernels;
}
namespace avx512 {
extern const RowKernels row_kernels;
}

}  // namespace chroma3d::slicing
