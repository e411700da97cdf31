// Lays a rendering over a picture of bytes. Compiled once per CPU path, and vectorized by the compiler.
#include "kernels.h"

namespace chroma3d::training::CPU_PATH {

void cover_forward(const float* __restrict rgb, const float* __restrict alpha,
                   const uint8_t* __restrict behind, float* __restrict covered, int64_t count) {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
        const float clear = (1 - alpha[pixel]) * (1 / 255.0f);
        for (int channel = 0; channel < 3; ++channel)
            covered[3 * pixel + channel] = rgb[3 * pixel + channel] + clear * behind[3 * pixel + channel];
    }
}

void cover_backward(const float* __restrict grad, const uint8_t* __restrict behind,
                    float* __restrict alpha_grad, int64_t count) {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
        float sum = 0;
        for (int channel = 0; channel < 3; ++channel)
            sum += grad[3 * pixel + channel] * behind[3 * pixel + channel];
        alpha_grad[pixel] = sum * (-1 / 255.0f);
    }
}

}  // namespace chroma3d::training::CPU_PATH
