// Real spherical harmonics of degrees 1 to 3, in the order and with the signs of a 3DGS PLY.
#pragma once

#include "../../native/lanes.h"

namespace chroma3d::rasterize {
namespace {

using lanes::Lanes;

constexpr float sh_constant = 0.28209479f;
constexpr float sh_factors[15] = {-0.48860251f, 0.48860251f,  -0.48860251f,                             //
                                  1.09254843f,  -1.09254843f, 0.31539157f,  -1.09254843f, 0.54627422f,  //
                                  -0.59004359f, 2.89061144f,  -0.45704580f, 0.37317633f,  -0.45704580f,
                                  1.44530572f,  -0.59004359f};

constexpr int rest_count_of(int degree) { return (degree + 1) * (degree + 1) - 1; }

// The harmonics at a unit direction.
template <int degree>
KERNEL_INLINE void harmonics(const Lanes (&direction)[3], Lanes* basis) {
    const Lanes x = direction[0], y = direction[1], z = direction[2];
    const Lanes xx = x * x, yy = y * y, zz = z * z;
    const Lanes polynomials[15] = {y,
                                   z,
                                   x,
                                   x * y,
                                   y * z,
                                   3 * zz - 1,
                                   x * z,
                                   xx - yy,
                                   y * (3 * xx - yy),
                                   x * y * z,
                                   y * (5 * zz - 1),
                                   z * (5 * zz - 3),
                                   x * (5 * zz - 1),
                                   z * (xx - yy),
                                   x * (xx - 3 * yy)};
    for (int k = 0; k < rest_count_of(degree); ++k) basis[k] = sh_factors[k] * polynomials[k];
}

// The gradient of the direction, not yet projected onto the sphere, from that of the harmonics.
template <int degree>
KERNEL_INLINE void harmonics_backward(const Lanes (&direction)[3], const Lanes* basis_grad,
                                      Lanes (&grad)[3]) {
    const Lanes x = direction[0], y = direction[1], z = direction[2];
    Lanes g[15];
    for (int k = 0; k < rest_count_of(degree); ++k) g[k] = sh_factors[k] * basis_grad[k];
    grad[0] = g[2], grad[1] = g[0], grad[2] = g[1];
    if constexpr (degree >= 2) {
        grad[0] += g[3] * y + g[6] * z + g[7] * 2 * x;
        grad[1] += g[3] * x + g[4] * z - g[7] * 2 * y;
        grad[2] += g[4] * y + g[5] * 6 * z + g[6] * x;
    }
    if constexpr (degree >= 3) {
        const Lanes xy = x * y, yz = y * z, xz = x * z, split = x * x - y * y, polar = 5 * z * z - 1;
        grad[0] += g[8] * 6 * xy + g[9] * yz + g[12] * polar + g[13] * 2 * xz + g[14] * 3 * split;
        grad[1] += g[8] * 3 * split + g[9] * xz + g[10] * polar - g[13] * 2 * yz - g[14] * 6 * xy;
        grad[2] += g[9] * xy + g[10] * 10 * yz + g[11] * 3 * polar + g[12] * 10 * xz + g[13] * split;
    }
}

}  // namespace
}  // namespace chroma3d::rasterize
