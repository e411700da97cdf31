// L1 + SSIM and its gradient, in one pass down a patch of the image. Compiled once per CPU path.
//
// Channels stay interleaved, so a pixel's neighbours in a row are three floats away. With x rendered and y
// the target, SSIM depends on four blurred maps: x, y, x^2 + y^2 and x y. Its derivatives with respect
// to the three that involve x are blurred again to give the gradient. Rows live in small rings, so
// nothing of the image's size is stored.
#include "../../native/lanes.h"
#include "kernels.h"

namespace chroma3d::training::CPU_PATH {
namespace {

using namespace lanes;

constexpr int radius = 5, taps = 2 * radius + 1;
constexpr float window[radius + 1] = {0.26601172f, 0.21300554f,  0.10936069f,
                                      0.03600077f, 0.007598758f, 0.001028380f};  // sigma 1.5, from the middle
constexpr float c1 = 0.01f * 0.01f, c2 = 0.03f * 0.03f;

// A row holds the patch's floats from `origin`, with the reach of two blurs on each side.
constexpr int reach = 16, origin = 2 * reach, row_size = 3 * loss_patch_width + 2 * origin + 16;
static_assert(reach >= 3 * radius && reach % lane_count == 0 && 3 * loss_patch_width % lane_count == 0);
using Row = float[row_size];

template <int maps>
struct Ring {
    alignas(64) Row rows[taps][maps];
    Row* operator[](int y) { return rows[(y + 2 * taps) % taps]; }
};

// `at(i)` is the value i steps from the middle.
template <class At>
KERNEL_INLINE Lanes blur(At at) {
    const auto pair = [&](int i) { return at(-i) + at(i); };
    const Lanes even = multiply_add(window[4], pair(4), multiply_add(window[2], pair(2), window[0] * at(0)));
    const Lanes odd = multiply_add(window[5], pair(5), multiply_add(window[3], pair(3), window[1] * pair(1)));
    return even + odd;
}

KERNEL_INLINE Lanes blur_along(const float* middle) {
    return blur([&](int i) { return load(middle + 3 * i); });
}

class Patch {
  public:
    Patch(const Loss& loss, int left, int top)
        : loss_(loss),
          left_(left),
          top_(top),
          bottom_(loss.height - top < loss_patch_height ? loss.height : top + loss_patch_height),
          floats_(3 * (loss.width - left < loss_patch_width ? loss.width - left : loss_patch_width)),
          end_(origin + (floats_ + lane_count - 1) / lane_count * lane_count),
          per_number_(float(1 / (3.0 * loss.width * loss.height))) {}

    double run() {
        const int halo = loss_.gradient ? radius : 0;
        for (int y = top_ - halo - radius; y < top_ - halo + radius; ++y) read_row(y);
        double total = 0;
        for (int y = top_ - halo; y < bottom_ + halo; ++y) {
            read_row(y + radius);
            if (y < 0 || y >= loss_.height) {
                std::memset(slopes_[y], 0, 3 * sizeof(Row));
            } else {
                read_weights(y);
                blur_down(y);
                const float row_loss = compare(y);
                if (y >= top_ && y < bottom_) total += row_loss;
            }
            if (loss_.gradient && y - radius >= top_) write_gradient(y - radius);
        }
        return total;
    }

  private:
    // Both images' row y, with zeros outside them.
    void read_row(int y) {
        const int64_t image_floats = 3 * int64_t(loss_.width), shift = 3 * int64_t(left_) - origin;
        const int64_t first = shift < 0 ? -shift : 0;
        const int64_t last = image_floats - shift < row_size ? image_floats - shift : row_size;
        const bool inside = y >= 0 && y < loss_.height;
        for (int i = 0; i < 2; ++i) {
            float* row = images_[y][i];
            if (!inside || last - first < row_size) std::memset(row, 0, sizeof(Row));
            if (inside)
                std::memcpy(row + first,
                            (i ? loss_.target : loss_.rendered) + y * image_floats + shift + first,
                            (last - first) * sizeof(float));
        }
    }

    // Each number's share of the mean, with zeros outside the image.
    void read_weights(int y) {
        float* row = weights_[y][0];
        std::memset(row, 0, sizeof(Row));
        const int first = left_ < radius ? -left_ : -radius, beyond = loss_.width - left_;
        const int last = beyond < loss_patch_width + radius ? beyond : loss_patch_width + radius;
        const float scale = per_number_;
        if (!loss_.weight) {
            for (int i = 3 * first; i < 3 * last; ++i) row[origin + i] = scale;
            return;
        }
        const float* weight = loss_.weight + int64_t(y) * loss_.width + left_;
        for (int x = first; x < last; ++x)
            for (int channel = 0; channel < 3; ++channel) row[origin + 3 * x + channel] = scale * weight[x];
    }

    void blur_down(int y) {
        const Row* rows[taps];
        for (int i = 0; i < taps; ++i) rows[i] = images_[y + i - radius];
        for (int k = 0, end = end_ + origin; k < end; k += lane_count) {
            const Lanes x = load(rows[radius][0] + k), t = load(rows[radius][1] + k);
            Lanes maps[4] = {x, t, multiply_add(x, x, t * t), x * t};
            for (Lanes& map : maps) map = window[0] * map;
            for (int i = 1; i <= radius; ++i) {
                const Lanes x0 = load(rows[radius - i][0] + k), t0 = load(rows[radius - i][1] + k);
                const Lanes x1 = load(rows[radius + i][0] + k), t1 = load(rows[radius + i][1] + k);
                const Lanes pairs[4] = {x0 + x1, t0 + t1,
                                        multiply_add(x0, x0, t0 * t0) + multiply_add(x1, x1, t1 * t1),
                                        multiply_add(x0, t0, x1 * t1)};
                for (int map = 0; map < 4; ++map) maps[map] = multiply_add(window[i], pairs[map], maps[map]);
            }
            for (int map = 0; map < 4; ++map) store(blurred_[map] + k, maps[map]);
        }
    }

    // Returns the loss of the patch's row y, and keeps SSIM's derivatives there, blurred along the row.
    float compare(int y) {
        const Row* images = images_[y];
        const float* weights = weights_[y][0];
        const float share = loss_.ssim_share;
        const int end = end_;
        Lanes total = 0;
        for (int k = origin - reach; k < end + reach; k += lane_count) {
            const Lanes mx = blur_along(blurred_[0] + k), mt = blur_along(blurred_[1] + k);
            const Lanes product = mx * mt, squares = mx * mx + mt * mt;
            const Lanes brightness = 2 * product + c1, brightness_norm = squares + c1;
            const Lanes contrast = 2 * (blur_along(blurred_[3] + k) - product) + c2;
            const Lanes contrast_norm = blur_along(blurred_[2] + k) - squares + c2;
            const Lanes inverse = 1 / (brightness_norm * contrast_norm),
                        ssim = brightness * contrast * inverse;

            const Lanes weight = load(weights + k), scale = weight * (-2 * share) * inverse;
            store(raw_slopes_[0] + k,
                  scale * (mt * (contrast - brightness) + mx * ssim * (brightness_norm - contrast_norm)));
            store(raw_slopes_[1] + k, -scale * ssim * brightness_norm);  // to be multiplied by x
            store(raw_slopes_[2] + k, scale * brightness);               // and by the target
            if (k < origin || k >= end) continue;
            const Lanes l1 = magnitude(load(images[0] + k) - load(images[1] + k));
            total += weight * ((1 - share) * l1 + share * (1 - ssim));
        }
        if (loss_.gradient) {
            Row* slopes = slopes_[y];
            for (int map = 0; map < 3; ++map)
                for (int k = origin; k < end; k += lane_count)
                    store(slopes[map] + k, blur_along(raw_slopes_[map] + k));
        }
        return sum(total);
    }

    void write_gradient(int y) {
        const Row* rows[taps];
        for (int i = 0; i < taps; ++i) rows[i] = slopes_[y + i - radius];
        const Row* images = images_[y];
        const float* weights = weights_[y][0];
        const float l1_share = 1 - loss_.ssim_share;
        Row gradient;
        for (int k = origin, end = end_; k < end; k += lane_count) {
            const auto down = [&](int map) {
                return blur([&](int i) { return load(rows[radius + i][map] + k); });
            };
            const Lanes x = load(images[0] + k), t = load(images[1] + k), l1 = l1_share * load(weights + k);
            store(gradient + k, down(0) + x * down(1) + t * down(2) + (((x > t) & l1) - ((x < t) & l1)));
        }
        std::memcpy(loss_.gradient + 3 * (int64_t(y) * loss_.width + left_), gradient + origin,
                    floats_ * sizeof(float));
    }

    const Loss loss_;
    const int left_, top_, bottom_, floats_, end_;
    const float per_number_;
    Ring<2> images_;
    Ring<1> weights_;
    Ring<3> slopes_;
    alignas(64) Row blurred_[4], raw_slopes_[3];
};

}  // namespace

double patch_loss(const Loss& loss, int left, int top) { return Patch(loss, left, top).run(); }

}  // namespace chroma3d::training::CPU_PATH
