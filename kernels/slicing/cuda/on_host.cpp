// Runs the CUDA threads one after another on the CPU. It is slow, and exists for the tests.
#include "kernels.h"
#include "threads.h"

namespace chroma3d::slicing::cuda {
namespace {

template <class Problem>
void for_each_thread(void (*run)(const Problem&, int, int), const Problem& problem) {
    for (int block = 0; block < pixel_blocks(problem.shape); ++block)
        for (int thread = 0; thread < block_size; ++thread) run(problem, block, thread);
}

template <int C>
void grid_grad(const Backward& problem) {
    for (int64_t warp = 0; warp < tile_warps(problem.shape); ++warp) {
        const Tile tile = find_tile(problem.shape, warp);
        float sums[4][C] = {};
        bool touched = false;
        for (int lane = 0; lane < warp_size; ++lane) touched |= sum_lane<C>(problem, tile, lane, sums);
        if (!touched) continue;
        for (int corner = 0; corner < 4; ++corner)
            for (int c = 0; c < C; ++c) corner_grad(problem, tile, corner)[c] += sums[corner][c];
    }
}

}  // namespace

void forward_on_host(const Forward& problem) {
    const bool affine = problem.shape.channels == affine_channels;
    for_each_thread(affine ? forward_thread<affine_channels> : forward_thread<1>, problem);
}

void backward_on_host(const Backward& problem) {
    const bool affine = problem.shape.channels == affine_channels;
    if (problem.image_grads)
        for_each_thread(affine ? image_grad_thread<affine_channels> : image_grad_thread<1>, problem);
    if (problem.grid_grads) (affine ? grid_grad<affine_channels> : grid_grad<1>)(problem);
}

}  // namespace chroma3d::slicing::cuda
