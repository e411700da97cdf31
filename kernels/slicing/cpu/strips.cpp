// Cuts a batch into strips of rows, and gives each strip its part of the grid as tables (see rows.h).
#include "strips.h"

#include <algorithm>
#include <vector>

#include "../../native/parallel.h"
#include "rows.h"

namespace chroma3d::slicing {
namespace {

constexpr int strip_height = 64;
constexpr int64_t pixels_per_thread = 1 << 15;  // less work than this does not repay starting a thread

int table_levels(const Shape& shape) { return cell_count(shape.levels) + 1; }

int table_size(const Shape& shape) {
    const int entries = cell_count(shape.columns) * table_levels(shape);
    return entries * (shape.channels == affine_channels ? 4 * affine_entry : confidence_entry);
}

// How a batch is cut up. It depends on the shape alone.
struct Plan {
    std::vector<Strip> strips;
    std::vector<int32_t> x_entries;
    std::vector<float> x_fractions;

    explicit Plan(const Shape& shape) : x_entries(shape.width), x_fractions(shape.width) {
        for (int image = 0; image < shape.batch; ++image)
            for (int cell = 0; cell < cell_count(shape.rows); ++cell) {
                const int end = first_pixel(cell + 1, shape.height, shape.rows);
                for (int y = first_pixel(cell, shape.height, shape.rows); y < end; y += strip_height)
                    strips.push_back({image, cell, y, std::min(y + strip_height, end)});
            }
        for (int x = 0; x < shape.width; ++x) {
            const Place place = place_at(pixel_position(x, shape.width, shape.columns), shape.columns);
            x_entries[x] = place.cell * table_levels(shape);
            x_fractions[x] = place.fraction;
        }
    }
};

// One row of a grid, [channels, levels, columns], whose levels are `stride` floats apart.
template <class Float>
struct GridRow {
    Float* values;
    int64_t stride;
};

// The top (side 0) or bottom (side 1) grid row of a strip.
template <class Float>
GridRow<Float> grid_row(Float* grids, const Shape& shape, const Strip& strip, int side) {
    const int64_t stride = int64_t(shape.rows) * shape.columns;
    const int64_t row = smaller(strip.cell + side, shape.rows - 1);
    return {grids + stride * strip.image * shape.channels * shape.levels + row * shape.columns, stride};
}

// Calls visit(left vertex, right vertex, table's left value, table's step) for every number in a table.
template <class Vertex, class Entry, class Visit>
void for_each_entry(const Shape& shape, GridRow<Vertex> row, Entry* table, Visit visit) {
    const bool affine = shape.channels == affine_channels;
    const int entry_size = affine ? affine_entry : confidence_entry;
    const int cells = cell_count(shape.columns), levels = table_levels(shape), plane = table_size(shape) / 4;
    const int right = shape.columns > 1;
    for (int channel = 0; channel < shape.channels; ++channel)
        for (int level = 0; level < levels; ++level) {
            Vertex* vertex =
                row.values + (channel * shape.levels + smaller(level, shape.levels - 1)) * row.stride;
            Entry* entry = table + channel % 4 * plane + channel / 4 + level * entry_size;
            for (int cell = 0; cell < cells; ++cell, entry += levels * entry_size)
                visit(vertex[cell], vertex[cell + right], entry[0], entry[entry_size / 2]);
        }
}

void pack(const Shape& shape, GridRow<const float> row, float* table) {
    for_each_entry(shape, row, table, [](float left, float right, float& value, float& step) {
        value = left;
        step = right - left;
    });
}

// The adjoint of `pack`.
void add_unpacked(const Shape& shape, const float* table_grad, GridRow<float> row_grad) {
    for_each_entry(shape, row_grad, table_grad, [](float& left, float& right, float value, float step) {
        left += value - step;
        right += step;
    });
}

// One thread's tables, aligned so that no entry straddles two cache lines.
class Tables {
  public:
    explicit Tables(const Shape& shape)
        : shape_(shape), size_(table_size(shape)), lines_(6 * size_ / 16 + 1) {}

    Workspace load(const float* grids, const Plan& plan, const Strip& strip) {
        for (int side = 0; side < 2; ++side) pack(shape_, grid_row(grids, shape_, strip, side), table(side));
        return {size_,
                plan.x_entries.data(),
                plan.x_fractions.data(),
                table(0),
                table(1),
                table(2),
                table(3),
                table(4),
                table(5)};
    }

  private:
    struct alignas(64) CacheLine {
        float values[16];
    };

    float* table(int64_t index) { return reinterpret_cast<float*>(lines_.data()) + index * size_; }

    Shape shape_;
    int size_;
    std::vector<CacheLine> lines_;
};

int useful_threads(const Shape& shape, int threads) {
    const int64_t pixels = int64_t(shape.batch) * shape.height * shape.width;
    return int(std::min<int64_t>(threads, 1 + pixels / pixels_per_thread));
}

}  // namespace

void cpu_forward(const Forward& problem, CpuPath path, int threads) {
    const RowKernels& kernels = FOR_CPU_PATH(path, row_kernels);
    const Plan plan(problem.shape);
    parallel_for(plan.strips.size(), useful_threads(problem.shape, threads), [&] {
        return [&, tables = Tables(problem.shape)](int64_t index) mutable {
            const Strip& strip = plan.strips[index];
            kernels.forward(problem, strip, tables.load(problem.grids, plan, strip));
        };
    });
}

// Each strip keeps its own gradient for its two grid rows. They are summed afterwards, in order.
void cpu_backward(const Backward& problem, CpuPath path, int threads) {
    const Shape& shape = problem.shape;
    const RowKernels& kernels = FOR_CPU_PATH(path, row_kernels);
    const Plan plan(shape);
    const int64_t strips = plan.strips.size(), lines = shape.channels * shape.levels;
    std::vector<float> partial_sums(problem.grid_grads ? 2 * strips * lines * shape.columns : 0);
    const auto partial_sum = [&](int64_t index, int side) {
        return GridRow<float>{partial_sums.data() + (2 * index + side) * lines * shape.columns,
                              shape.columns};
    };

    parallel_for(strips, useful_threads(shape, threads), [&] {
        return [&, tables = Tables(shape)](int64_t index) mutable {
            const Workspace work = tables.load(problem.grids, plan, plan.strips[index]);
            kernels.backward(problem, plan.strips[index], work);
            if (!problem.grid_grads) return;
            for (int side = 0; side < 2; ++side) {
                float* table_grad = side ? work.bottom_grad : work.top_grad;
                add_unpacked(shape, table_grad, partial_sum(index, side));
                std::fill_n(table_grad, work.table_size, 0.0f);
            }
        };
    });

    if (!problem.grid_grads) return;
    for (int64_t index = 0; index < strips; ++index)
        for (int side = 0; side < 2; ++side) {
            const GridRow<float> from = partial_sum(index, side);
            const GridRow<float> to = grid_row(problem.grid_grads, shape, plan.strips[index], side);
            for (int64_t line = 0; line < lines; ++line)
                for (int x = 0; x < shape.columns; ++x)
                    to.values[line * to.stride + x] += from.values[line * from.stride + x];
        }
}

}  // namespace chroma3d::slicing
