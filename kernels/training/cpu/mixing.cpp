// [colours, 1, features] @ matrix, and its gradients, eight rows at a time. Compiled once per CPU path.
#include "../../native/lane_rows.h"
#include "kernels.h"

namespace chroma3d::training::CPU_PATH {
namespace {

using namespace lanes;

using Colour = Lanes[3];

// Eight rows of a chunk. `Row` gives each lane's offset from the first, and is known when compiling
// for every group but the last.
template <class Row>
struct Group {
    int number;
    int64_t first;
    Row row;

    Lanes read(const float* column, int64_t stride) const {
        const auto at = [&](int lane) { return column[(first + row(lane)) * stride]; };
        return from_values(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
    }
    void write(float* column, int64_t stride, Lanes values) const {
        float each[lane_count];
        store(each, values);
        for (int lane = 0; lane < lane_count; ++lane) column[(first + row(lane)) * stride] = each[lane];
    }
    // Zero in the lanes that only pad the last group.
    Lanes real(Lanes values) const { return (from_values(0, 1, 2, 3, 4, 5, 6, 7) <= float(row(7))) & values; }
};

template <class Visit>
KERNEL_INLINE void for_each_group(const Mixing& mixing, int64_t begin, Visit visit) {
    const int count = mixing.count - begin < mixing_chunk ? int(mixing.count - begin) : mixing_chunk;
    const int whole = count / lane_count, left = count % lane_count;
    const auto in_order = [](int lane) { return lane; };
    const auto padded = [left](int lane) { return lane < left ? lane : left - 1; };
    for (int i = 0; i < whole; ++i) visit(Group<decltype(in_order)>{i, begin + i * lane_count, in_order});
    if (left) visit(Group<decltype(padded)>{whole, begin + whole * lane_count, padded});
}

// One column's share of the backward pass: `column_grad` may be null, and `row_grad` is for the matrix.
KERNEL_INLINE void column_backward(const Mixing& mixing, int64_t begin, const Colour* mixed_grads,
                                   const float* column, int stride, const float* row, float* column_grad,
                                   float* row_grad) {
    const Colour factors = {row[0], row[1], row[2]};
    Colour totals = {0, 0, 0};
    for_each_group(mixing, begin, [&](auto group) {
        const Colour& grad = mixed_grads[group.number];
        const Lanes values = group.real(group.read(column, stride));
        for (int i = 0; i < 3; ++i) totals[i] = multiply_add(values, grad[i], totals[i]);
        if (column_grad)
            group.write(column_grad, stride,
                        grad[0] * factors[0] + grad[1] * factors[1] + grad[2] * factors[2]);
    });
    for (int i = 0; i < 3; ++i) row_grad[i] = sum(totals[i]);
}

}  // namespace

void mix_forward(const Mixing& shared, int64_t begin, float* mixed) {
    const Mixing mixing = shared;  // a copy that the stores cannot alias
    const float* offset = mixing.matrix + 3 * 3;
    for_each_group(mixing, begin, [&](auto group) {
        Colour sums = {offset[0], offset[1], offset[2]};
        const auto add = [&](Lanes values, const float* row) {
            for (int i = 0; i < 3; ++i) sums[i] = multiply_add(values, row[i], sums[i]);
        };
        for (int k = 0; k < 3; ++k) add(group.read(mixing.colours + k, 3), mixing.matrix + 3 * k);
        for (int k = 0; k < mixing.feature_count; ++k)
            add(group.read(mixing.features + k, mixing.feature_count), mixing.matrix + 3 * (4 + k));
        for (int i = 0; i < 3; ++i) group.write(mixed + i, 3, sums[i]);
    });
}

void mix_backward(const Mixing& mixing, int64_t begin, const MixingGrads& grads, float* matrix_share) {
    Colour mixed_grads[mixing_chunk / lane_count], offset_grad = {0, 0, 0};
    for_each_group(mixing, begin, [&](auto group) {
        for (int i = 0; i < 3; ++i) {
            mixed_grads[group.number][i] = group.read(grads.mixed + i, 3);
            offset_grad[i] += group.real(mixed_grads[group.number][i]);
        }
    });
    for (int k = 0; k < 3; ++k) {
        matrix_share[3 * 3 + k] = sum(offset_grad[k]);
        column_backward(mixing, begin, mixed_grads, mixing.colours + k, 3, mixing.matrix + 3 * k,
                        grads.colours ? grads.colours + k : nullptr, matrix_share + 3 * k);
    }
    for (int k = 0; k < mixing.feature_count; ++k)
        column_backward(mixing, begin, mixed_grads, mixing.features + k, mixing.feature_count,
                        mixing.matrix + 3 * (4 + k), grads.features ? grads.features + k : nullptr,
                        matrix_share + 3 * (4 + k));
}

}  // namespace chroma3d::training::CPU_PATH
