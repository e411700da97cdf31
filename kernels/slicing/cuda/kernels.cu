// Launches the threads of threads.h. Only launching and the sum over a warp are particular to a GPU.
#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>

#include "kernels.h"
#include "threads.h"

namespace chroma3d::slicing::cuda {
namespace {

constexpr unsigned whole_warp = 0xffffffffu;

template <int C>
__global__ void __launch_bounds__(block_size) forward_kernel(const Forward problem) {
    forward_thread<C>(problem, blockIdx.x, threadIdx.x);
}

template <int C>
__global__ void __launch_bounds__(block_size) image_grad_kernel(const Backward problem) {
    image_grad_thread<C>(problem, blockIdx.x, threadIdx.x);
}

// Both early returns are taken by a whole warp or by none of it.
template <int C>
__global__ void __launch_bounds__(block_size) grid_grad_kernel(const Backward problem, int64_t warps) {
    const int64_t warp = int64_t(blockIdx.x) * block_warps + threadIdx.x / warp_size;
    const int lane = threadIdx.x % warp_size;
    if (warp >= warps) return;
    const Tile tile = find_tile(problem.shape, warp);
    float sums[4][C] = {};
    if (!__any_sync(whole_warp, sum_lane<C>(problem, tile, lane, sums))) return;
    KERNEL_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
        float mine = 0.0f;  // lane c takes channel c, so a corner costs one coalesced atomic instruction
        KERNEL_UNROLL
        for (int c = 0; c < C; ++c) {
            float sum = sums[corner][c];
            KERNEL_UNROLL
            for (int offset = warp_size / 2; offset > 0; offset /= 2)
                sum += __shfl_xor_sync(whole_warp, sum, offset);
            if (lane == c) mine = sum;
        }
        if (lane < C) atomicAdd(corner_grad(problem, tile, corner) + lane, mine);
    }
}

void check(cudaError_t status) {
    if (status != cudaSuccess)
        throw std::runtime_error(std::string("CUDA slicing: ") + cudaGetErrorString(status));
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, uintptr_t stream, Arguments... arguments) {
    if (blocks == 0) return;
    if (blocks > INT_MAX) throw std::invalid_argument("CUDA slicing: the batch is too large for one launch");
    kernel<<<unsigned(blocks), block_size, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
    check(cudaGetLastError());
}

}  // namespace

void forward(const Forward& problem, int device, uintptr_t stream) {
    const bool affine = problem.shape.channels == affine_channels;
    check(cudaSetDevice(device));
    launch(affine ? forward_kernel<affine_channels> : forward_kernel<1>, pixel_blocks(problem.shape), stream,
           problem);
}

void backward(const Backward& problem, int device, uintptr_t stream) {
    const bool affine = problem.shape.channels == affine_channels;
    check(cudaSetDevice(device));
    if (problem.image_grads) {
        const auto kernel = affine ? image_grad_kernel<affine_channels> : image_grad_kernel<1>;
        launch(kernel, pixel_blocks(problem.shape), stream, problem);
    }
    if (problem.grid_grads) {
        const auto kernel = affine ? grid_grad_kernel<affine_channels> : grid_grad_kernel<1>;
        const int64_t warps = tile_warps(problem.shape);
        launch(kernel, divide_up(warps, block_warps), stream, problem, warps);
    }
}

// Loading a kernel needs a driver that is new enough, a GPU, and code for that GPU.
std::string obstacle() {
    int driver_version = 0;
    if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0)
        return "no NVIDIA driver is installed";
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, forward_kernel<1>);
    cudaGetLastError();  // a failure here must not be blamed on a later launch
    return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace chroma3d::slicing::cuda
