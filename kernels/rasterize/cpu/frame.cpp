// Drives the rasterizer: project, sort by depth, deal to tiles, blend; and back.
#include "frame.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "../../native/buffer.h"
#include "../../native/team.h"

namespace chroma3d::rasterize {

struct Frame::Memory {
    Buffer<Splat> splats;  // by id, like `boxes` and `sums`
    Buffer<TileBox> boxes, sorted_boxes;
    Buffer<DepthKey> keys, spare_keys;
    Buffer<uint32_t> ids;
    Buffer<uint64_t> masks;
    Buffer<TileEnd> ends;
    Buffer<Sums> visit_sums, sums;
    std::vector<Tile> tiles;
};

namespace {

// A training loop still holds the last frame while it renders the next, so two are worth keeping.
std::mutex spare_mutex;
std::unique_ptr<Frame::Memory> spare_memory[2];

std::unique_ptr<Frame::Memory> take_memory() {
    const std::lock_guard lock(spare_mutex);
    for (auto& spare : spare_memory)
        if (spare) return std::move(spare);
    return std::make_unique<Frame::Memory>();
}

// A stable radix sort; positive floats order as their bits do. Returns whichever array holds the result.
const DepthKey* sort_by_depth(DepthKey* keys, DepthKey* spare, int64_t count) {
    constexpr int passes = 3, bits = 11, digits = 1 << bits;
    const auto digit = [](DepthKey key, int pass) { return key.depth_bits >> pass * bits & (digits - 1); };
    uint32_t next[passes][digits] = {};
    for (int64_t i = 0; i < count; ++i)
        for (int pass = 0; pass < passes; ++pass) ++next[pass][digit(keys[i], pass)];
    for (int pass = 0; pass < passes; ++pass) {
        uint32_t total = 0;
        for (uint32_t& start : next[pass]) total += std::exchange(start, total);
        for (int64_t i = 0; i < count; ++i) spare[next[pass][digit(keys[i], pass)]++] = keys[i];
        std::swap(keys, spare);
    }
    return keys;
}

// Counts the boxes over each tile, into a zeroed grid with one more row and column than there are tiles.
void count_boxes(const TileBox* boxes, int64_t count, int64_t rows, int64_t stride, int64_t* grid) {
    for (const TileBox* box = boxes; box < boxes + count; ++box) {
        int64_t *top = grid + box->top * stride, *bottom = grid + box->bottom * stride;
        ++top[box->left], --top[box->right], --bottom[box->left], ++bottom[box->right];
    }
    for (int64_t y = 0; y < rows; ++y)
        for (int64_t x = 0, along_row = 0; x < stride; ++x) {
            along_row += grid[y * stride + x];
            grid[y * stride + x] = along_row + (y ? grid[(y - 1) * stride + x] : 0);
        }
}

void add(const Sums& from, Sums& to) {
    std::array<float, sizeof(Sums) / sizeof(float)> a, b;
    std::memcpy(&a, &from, sizeof a), std::memcpy(&b, &to, sizeof b);
    for (size_t i = 0; i < a.size(); ++i) b[i] += a[i];
    std::memcpy(&to, &b, sizeof b);
}

// Totals the visits of Gaussians begin..end, always in the order of the tiles.
void total_visits(const std::vector<Tile>& tiles, const Sums* visits, uint32_t begin, uint32_t end,
                  Sums* totals) {
    std::fill(totals + begin, totals + end, Sums{});
    constexpr int64_t group = 256;
    for (const Tile& tile : tiles) {
        for (int64_t first = 0; first < tile.count; first += group) {
            int64_t ours[group], count = 0;  // listed first, as a branch here could not be predicted
            for (int64_t i = first, last = std::min(first + group, tile.count); i < last; ++i)
                ours[count] = i, count += tile.ids[i] - begin < end - begin;
            for (int64_t k = 0; k < count; ++k) add(visits[ours[k]], totals[tile.ids[ours[k]]]);
        }
        visits += tile.count;
    }
}

}  // namespace

Frame::Frame(const Scene& scene, const Images<float>& images, CpuPath path, int threads)
    : scene_(scene), path_(path), memory_(take_memory()) {
    Memory& memory = *memory_;
    const int64_t count = project(threads);
    bin(sort_by_depth(memory.keys.data(), memory.spare_keys.reserve(count), count), count, threads);
    run_tasks(memory.tiles.size(), threads, [&](int64_t tile) {
        FOR_CPU_PATH(path_, blend_kernels).forward(scene_, memory.splats.data(), memory.tiles[tile], images);
    });
}

Frame::~Frame() {
    const std::lock_guard lock(spare_mutex);
    for (auto& spare : spare_memory)
        if (!spare) spare = std::move(memory_);
}

// Lists the splats in view in `keys`, and returns their number.
int64_t Frame::project(int threads) {
    Splat* splats = memory_->splats.reserve(scene_.count);
    TileBox* boxes = memory_->boxes.reserve(scene_.count);
    DepthKey* keys = memory_->keys.reserve(scene_.count);
    std::vector<int> counts(divide_up(scene_.count, batch_size));
    run_tasks(counts.size(), threads, [&](int64_t batch) {
        const int64_t begin = batch * batch_size, end = std::min(begin + batch_size, scene_.count);
        counts[batch] =
            FOR_CPU_PATH(path_, project_kernels).forward(scene_, begin, end, splats, boxes, keys + begin);
    });
    int64_t total = 0;
    for (size_t batch = 0; batch < counts.size(); total += counts[batch++])
        std::memmove(keys + total, keys + batch * batch_size, counts[batch] * sizeof(DepthKey));
    return total;
}

// Gives each tile the ids of the splats whose boxes cover it. Each thread deals one range of depths.
void Frame::bin(const DepthKey* keys, int64_t count, int threads) {
    Memory& memory = *memory_;
    const int64_t columns = divide_up(scene_.width, tile_width), rows = divide_up(scene_.height, tile_height);
    const int64_t stride = columns + 1, grid_size = stride * (rows + 1) + 8;  // grids share no cache line
    const int64_t parts = std::clamp<int64_t>(count / batch_size, 1, threads);
    const auto start = [&](int64_t part) { return count * part / parts; };

    std::vector<int64_t> grids(parts * grid_size);  // counts, and then where each part writes next
    TileBox* boxes = memory.sorted_boxes.reserve(count);
    run_tasks(parts, threads, [&](int64_t part) {
        const int64_t begin = start(part), end = start(part + 1);
        for (int64_t i = begin; i < end; ++i) boxes[i] = memory.boxes.data()[keys[i].id];
        count_boxes(boxes + begin, end - begin, rows, stride, &grids[part * grid_size]);
    });

    int64_t total = 0;
    memory.tiles.clear();
    for (int y = 0; y < rows; ++y)
        for (int x = 0; x < columns; ++x) {
            const int64_t first = total;
            for (int64_t part = 0; part < parts; ++part)
                total += std::exchange(grids[part * grid_size + y * stride + x], total);
            memory.tiles.push_back(
                {x * tile_width, y * tile_height, total - first, nullptr, nullptr, nullptr});
        }
    uint32_t* const ids = memory.ids.reserve(total);
    uint64_t* const masks = memory.masks.reserve(total);
    TileEnd* ends = memory.ends.reserve(rows * columns);
    int64_t first = 0;
    for (Tile& tile : memory.tiles)
        tile.ids = ids + first, tile.masks = masks + first, tile.end = ends++, first += tile.count;

    run_tasks(parts, threads, [&](int64_t part) {
        int64_t* const next = &grids[part * grid_size];
        for (int64_t i = start(part), end = start(part + 1), step = stride; i < end; ++i) {
            const TileBox box = boxes[i];
            const uint32_t id = keys[i].id;
            for (int y = box.top; y < box.bottom; ++y)
                for (int x = box.left; x < box.right; ++x) ids[next[y * step + x]++] = id;
        }
    });
}

void Frame::backward(const Images<const float>& image_grads, const Gradients& grads, float* pose_grad,
                     int threads) {
    Memory& memory = *memory_;
    const std::vector<Tile>& tiles = memory.tiles;
    std::vector<int64_t> firsts{0};
    for (const Tile& tile : tiles) firsts.push_back(firsts.back() + tile.count);
    Sums* const visit_sums = memory.visit_sums.reserve(firsts.back());
    run_tasks(tiles.size(), threads, [&](int64_t tile) {
        FOR_CPU_PATH(path_, blend_kernels)
            .backward(scene_, memory.splats.data(), tiles[tile], image_grads, visit_sums + firsts[tile]);
    });

    Sums* const sums = memory.sums.reserve(scene_.count);
    run_tasks(threads, threads, [&](int64_t part) {
        total_visits(tiles, visit_sums, scene_.count * part / threads, scene_.count * (part + 1) / threads,
                     sums);
    });

    std::vector<std::array<float, 12>> pose_shares(divide_up(scene_.count, batch_size));
    run_tasks(pose_shares.size(), threads, [&](int64_t batch) {
        const int64_t begin = batch * batch_size, end = std::min(begin + batch_size, scene_.count);
        FOR_CPU_PATH(path_, project_kernels)
            .backward(scene_, begin, end, memory.splats.data(), sums, grads,
                      pose_grad ? pose_shares[batch].data() : nullptr);
    });
    for (int i = 0; pose_grad && i < 12; ++i) {
        double total = 0;
        for (const auto& share : pose_shares) total += share[i];
        pose_grad[i] = float(total);
    }
}

}  // namespace chroma3d::rasterize
