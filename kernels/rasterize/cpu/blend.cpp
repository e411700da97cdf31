// Blends one tile, forward and backward. Compiled once per CPU path.
//
// The tile's pixels stay in the first-level cache while the splats pass over them in order of depth.
// Each splat visits only the blocks in which it reaches a pixel, and in which a pixel is still open.
#include "../../native/lane_rows.h"
#include "stages.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace chroma3d::rasterize::CPU_PATH {
namespace {

using namespace lanes;

constexpr int block_count = blocks_per_side * blocks_per_side;
static_assert(block_width * block_height == lane_count && block_count == 64);

// The centres of each block's pixels, from the tile's corner.
struct Centres {
    alignas(64) float x[block_count][lane_count] = {};
    alignas(64) float y[block_count][lane_count] = {};
    constexpr Centres() {
        for (int block = 0; block < block_count; ++block)
            for (int lane = 0; lane < lane_count; ++lane) {
                x[block][lane] = block % blocks_per_side * block_width + lane % block_width + 0.5f;
                y[block][lane] = block / blocks_per_side * block_height + lane / block_width + 0.5f;
            }
    }
};
constexpr Centres centres;

KERNEL_INLINE int lowest_block(uint64_t mask) {
#ifdef _MSC_VER
    unsigned long index;
    _BitScanForward64(&index, mask);
    return int(index);
#else
    return __builtin_ctzll(mask);
#endif
}

// Calls visit(block, first lane, pixel's index in the image, pixel count) for each block's rows in the image.
template <class Visit>
KERNEL_INLINE void for_each_run(const Scene& scene, const Tile& tile, Visit visit) {
    const int width = scene.width - tile.left, height = scene.height - tile.top;
    for (int y = 0; y < tile_height && y < height; ++y)
        for (int x = 0; x < tile_width && x < width; x += block_width) {
            const int block = y / block_height * blocks_per_side + x / block_width;
            const int lane = y % block_height * block_width;
            const int64_t pixel = int64_t(tile.top + y) * scene.width + tile.left + x;
            if (x + block_width <= width) visit(block, lane, pixel, block_width);
            else visit(block, lane, pixel, width - x);
        }
}

// A splat in one tile's coordinates.
struct Footprint {
    Lanes a, b, c, u0, v0, log2_opacity;

    Footprint(const Splat& splat, const Tile& tile)
        : a(splat.a), b(splat.b), c(splat.c), log2_opacity(splat.log2_opacity) {
        const Lanes dx = float(tile.left) - splat.x, dy = float(tile.top) - splat.y;
        u0 = multiply_add(a, dx, b * dy), v0 = c * dy;
    }
    Lanes u(size_t block) const {
        return multiply_add(a, load(centres.x[block]), multiply_add(b, load(centres.y[block]), u0));
    }
    Lanes v(size_t block) const { return multiply_add(c, load(centres.y[block]), v0); }
    Lanes log2_alpha(Lanes u, Lanes v) const { return minus_square(minus_square(log2_opacity, v), u); }
};

// The blocks in which each of eight splats reaches a pixel, from the ellipse's span on every pixel row.
void find_blocks(const Splat* splats, const uint32_t* ids, const Tile& tile, uint64_t* masks) {
    Lanes splat[6];
    load_rows<6>(&splats->x, sizeof(Splat) / sizeof(float), ids, splat);
    const auto& [x, y, a, b, c, log2_opacity] = splat;
    const Lanes reach = log2_opacity - (log2_min_alpha - 1e-3f);
    const Lanes blocks_per_u = 1.0f / block_width / a, shear = -b * blocks_per_u;
    const Lanes origin = (x - float(tile.left)) * (1.0f / block_width), top = float(tile.top) + 0.5f - y;
    // A block's pixel centres lie between 1/8 and 7/8 of its width.
    constexpr float to_first = -0.376f, to_end = 0.376f;

    uint32_t halves[2][lane_count];
    for (int half = 0; half < 2; ++half) {
        Lanes bits = 0;
        for (int row = tile_height / 2 - 1; row >= 0; --row) {
            const Lanes dy = top + float(half * tile_height / 2 + row);
            const Lanes room = minus_square(reach, c * dy);
            const Lanes radius = square_root(greater(room, 0)) * blocks_per_u;
            const Lanes middle = multiply_add(shear, dy, origin);
            const Lanes first = lesser(greater(middle - radius + to_first, 0), blocks_per_side);
            const Lanes end = lesser(greater(middle + radius + to_end, 0), blocks_per_side);
            const Lanes span = truncate_to_bits(times_power_of_two(1, end) - times_power_of_two(1, first));
            if (row % block_height == block_height - 1) bits = shift_bits_left(bits, blocks_per_side);
            bits = bits | ((room >= 0) & span);
        }
        store(halves[half], bits);
    }
    for (int i = 0; i < lane_count; ++i) masks[i] = uint64_t(halves[1][i]) << 32 | halves[0][i];
}

// What the strokes of one visit share.
struct Paint {
    float channels[4];  // red, green, blue, depth
    float visits;       // up to and including this one

    Paint() = default;
    Paint(const Splat& splat, int64_t visits)
        : channels{splat.rgb[0], splat.rgb[1], splat.rgb[2], splat.depth}, visits(float(visits)) {}
};

// A stroke is one splat's work in one block. Strokes queue up between short loops, because one long loop
// runs out of registers, and fills the processor with instructions that wait for the exponential.
constexpr int enough_strokes = 64, max_strokes = enough_strokes + block_count;

struct alignas(64) Block {
    float transmittance[lane_count];  // negated once the pixel has stopped
    float visits[lane_count];
    float channels[4][lane_count];
};

struct alignas(64) Stroke {
    float alpha[lane_count];  // not yet capped
    Block* block;
    const Paint* paint;

    void keep(Lanes /* u */, Lanes /* v */) {}
};

// Queues one visit's strokes at `next`, and returns their end.
template <class AnyStroke, class AnyBlock>
KERNEL_INLINE AnyStroke* queue_strokes(const Splat& splat, const Tile& tile, uint64_t mask,
                                       const Paint* paint, AnyBlock* blocks, AnyStroke* next) {
    const Footprint footprint(splat, tile);
    for (; mask; mask &= mask - 1, ++next) {
        const size_t index = lowest_block(mask);
        const Lanes u = footprint.u(index), v = footprint.v(index), power = footprint.log2_alpha(u, v);
        store(next->alpha, (power >= log2_min_alpha) & quick_exp2(power));
        next->block = blocks + index, next->paint = paint, next->keep(u, v);
    }
    return next;
}

KERNEL_INLINE void draw(const Stroke& stroke) {
    Block& block = *stroke.block;
    const Paint& paint = *stroke.paint;
    const Lanes before = load(block.transmittance);
    const Lanes taken = lesser(load(stroke.alpha), max_alpha) * before, after = before - taken;
    const Lanes open = after > min_transmittance, weight = open & taken;
    store(block.transmittance, (before - weight) | unless(open, -0.0f));
    store(block.visits, greater(open & paint.visits, load(block.visits)));
    for (int i = 0; i < 4; ++i)
        store(block.channels[i], multiply_add(weight, paint.channels[i], load(block.channels[i])));
}

// The blocks in which a pixel has not stopped.
KERNEL_INLINE uint64_t open_blocks(const Block* blocks) {
    uint64_t open = 0;
    for (int index = block_count - 1; index >= 0; --index)
        open = 2 * open + any(load(blocks[index].transmittance) > 0);
    return open;
}

void forward(const Scene& scene, const Splat* splats, Tile& tile, const Images<float>& images) {
    Block blocks[block_count] = {};
    for (int index = 0; index < block_count; ++index) {
        const Lanes inside = (load(centres.x[index]) < float(scene.width - tile.left)) &
                             (load(centres.y[index]) < float(scene.height - tile.top));
        store(blocks[index].transmittance, select(inside, 1, -1));
    }

    constexpr int group = 8 * lane_count;
    int64_t kept = 0;
    Stroke strokes[max_strokes];
    for (int64_t first = 0; first < tile.count; first += group) {
        const uint64_t open = open_blocks(blocks);
        if (!open) break;
        const int count = tile.count - first < group ? int(tile.count - first) : group;
        uint32_t ids[group];
        uint64_t masks[group];
        for (int i = 0; i < group; ++i) ids[i] = tile.ids[first + (i < count ? i : 0)];
        for (int i = 0; i < count; i += lane_count) find_blocks(splats, ids + i, tile, masks + i);
        int touching = 0;
        for (int i = 0; i < count; ++i) {
            if (first + group + i < tile.count) {
                const Splat& ahead = splats[tile.ids[first + group + i]];
                prefetch(&ahead.x), prefetch(&ahead.depth);
            }
            ids[touching] = ids[i], masks[touching] = masks[i] & open;
            touching += masks[touching] != 0;
        }
        Paint paints[group];
        for (int i = 0; i < touching;) {
            Stroke* end = strokes;
            for (; i < touching && end < strokes + enough_strokes; ++i) {
                tile.ids[kept] = ids[i], tile.masks[kept] = masks[i];
                paints[i] = Paint(splats[ids[i]], ++kept);
                end = queue_strokes(splats[ids[i]], tile, masks[i], paints + i, blocks, end);
            }
            for (const Stroke* stroke = strokes; stroke < end; ++stroke) draw(*stroke);
        }
    }
    tile.count = kept;

    for (int index = 0; index < block_count; ++index) {
        store(tile.end->transmittance + index * lane_count, magnitude(load(blocks[index].transmittance)));
        store(tile.end->visits + index * lane_count, load(blocks[index].visits));
    }
    for_each_run(scene, tile, [&](int index, int lane, int64_t pixel, int count) {
        const Block& block = blocks[index];
        for (int i = 0; i < count; ++i)
            for (int channel = 0; channel < 3; ++channel)
                images.rgb[3 * (pixel + i) + channel] = block.channels[channel][lane + i];
        for (int i = 0; i < count; ++i) images.alpha[pixel + i] = 1 - fabsf(block.transmittance[lane + i]);
        for (int i = 0; i < count; ++i) images.depth[pixel + i] = block.channels[3][lane + i];
    });
}

struct alignas(32) BlockGrads {
    float transmittance[lane_count];  // behind the splats that are not yet undone
    float visits[lane_count];
    float behind[lane_count];  // what the loss gains per unit of that transmittance
    float channels[4][lane_count];
};

struct alignas(32) StrokeGrads {
    float alpha[lane_count];  // not yet capped; once the stroke is undone, its blending weight
    float u[lane_count], v[lane_count];
    float q[lane_count];  // the gradient of log(alpha)
    BlockGrads* block;
    const Paint* paint;

    void keep(Lanes new_u, Lanes new_v) { store(u, new_u), store(v, new_v); }
};

template <int channel_count>
KERNEL_INLINE void undraw(StrokeGrads& stroke) {
    BlockGrads& block = *stroke.block;
    const Paint& paint = *stroke.paint;
    const Lanes uncapped = (load(block.visits) >= paint.visits) & load(stroke.alpha);
    const Lanes alpha = lesser(uncapped, max_alpha), behind = load(block.behind);
    const Lanes before = load(block.transmittance) / (1 - alpha), weight = alpha * before;
    Lanes gain = paint.channels[0] * load(block.channels[0]) - behind;
    for (int i = 1; i < channel_count; ++i)
        gain = multiply_add(paint.channels[i], load(block.channels[i]), gain);
    store(block.transmittance, before);
    store(block.behind, multiply_add(alpha, gain, behind));
    store(stroke.alpha, weight);
    store(stroke.q, weight * ((uncapped <= max_alpha) & gain));
}

// Sums the gradients of one visit, from its undone strokes.
template <int channel_count>
KERNEL_INLINE void sum_strokes(const Splat& splat, const StrokeGrads* stroke, const StrokeGrads* end,
                               Sums& sums) {
    const Lanes shear = splat.b / splat.c;
    Lanes channel_grads[4] = {0, 0, 0, 0};
    Lanes q_sum = 0, qu_sum = 0, qv_sum = 0, quu = 0, quv = 0, qvv = 0, abs_x = 0, abs_y = 0, coverage = 0;
    do {
        const Lanes weight = load(stroke->alpha);
        coverage += weight;
        for (int i = 0; i < channel_count; ++i)
            channel_grads[i] = multiply_add(weight, load(stroke->block->channels[i]), channel_grads[i]);
        const Lanes q = load(stroke->q), qu = q * load(stroke->u), qv = q * load(stroke->v);
        q_sum += q, qu_sum += qu, qv_sum += qv;
        quu = multiply_add(qu, load(stroke->u), quu), quv = multiply_add(qu, load(stroke->v), quv);
        qvv = multiply_add(qv, load(stroke->v), qvv);
        abs_x += magnitude(qu), abs_y += magnitude(multiply_add(shear, qu, qv));
    } while (++stroke != end);
    store_sums(&sums.q, q_sum, qu_sum, qv_sum, coverage);
    store_sums(&sums.quu, quu, quv, qvv, channel_grads[3]);
    store_sums(sums.rgb_grad, channel_grads[0], channel_grads[1], channel_grads[2], 0);
    store_sums(&sums.abs_x, abs_x, abs_y * splat.c, 0, 0);
}

// From back to front. Every visit has a stroke.
template <int channel_count>
void undraw_all(const Splat* splats, const Tile& tile, BlockGrads* blocks, Sums* sums) {
    constexpr int lookahead = 12;
    StrokeGrads strokes[max_strokes], *starts[enough_strokes + 1] = {strokes};
    Paint paints[enough_strokes];
    for (int64_t last = tile.count - 1; last >= 0;) {
        int visits = 0;
        StrokeGrads* end = strokes;
        for (int64_t i = last; i >= 0 && end < strokes + enough_strokes; --i) {
            const Splat& splat = splats[tile.ids[i]];
            const Splat& ahead = splats[tile.ids[i < lookahead ? 0 : i - lookahead]];
            prefetch(&ahead.x), prefetch(&ahead.depth);
            paints[visits] = Paint(splat, i + 1);
            end = queue_strokes(splat, tile, tile.masks[i], paints + visits, blocks, end);
            starts[++visits] = end;
        }
        for (StrokeGrads* stroke = strokes; stroke < end; ++stroke) undraw<channel_count>(*stroke);
        for (int i = 0; i < visits; ++i, --last)
            sum_strokes<channel_count>(splats[tile.ids[last]], starts[i], starts[i + 1], sums[last]);
    }
}

void backward(const Scene& scene, const Splat* splats, const Tile& tile, const Images<const float>& grads,
              Sums* sums) {
    if (tile.count == 0) return;
    BlockGrads blocks[block_count] = {};
    for (int index = 0; index < block_count; ++index) {
        store(blocks[index].transmittance, load(tile.end->transmittance + index * lane_count));
        store(blocks[index].visits, load(tile.end->visits + index * lane_count));
    }
    for_each_run(scene, tile, [&](int index, int lane, int64_t pixel, int count) {
        BlockGrads& block = blocks[index];
        for (int i = 0; grads.rgb && i < count; ++i)
            for (int channel = 0; channel < 3; ++channel)
                block.channels[channel][lane + i] = grads.rgb[3 * (pixel + i) + channel];
        for (int i = 0; grads.alpha && i < count; ++i) block.behind[lane + i] = -grads.alpha[pixel + i];
        for (int i = 0; grads.depth && i < count; ++i) block.channels[3][lane + i] = grads.depth[pixel + i];
    });
    (grads.depth ? undraw_all<4> : undraw_all<3>)(splats, tile, blocks, sums);
}

}  // namespace

const BlendKernels blend_kernels = {forward, backward};

}  // namespace chroma3d::rasterize::CPU_PATH
