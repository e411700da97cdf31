"""Every backend against the reference, run in float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from chroma3d.kernels import _cpu
from chroma3d.kernels.backends import PATHS, SUPPORTED_PATHS, cuda_status, forced_path
from chroma3d.kernels.slicing._torch_impl import GUIDE_WEIGHTS, slice_grid_torch
from chroma3d.kernels.slicing.autograd import Backend, slice_grid, slice_with

PIXEL_TYPES = [torch.uint8, torch.uint16, torch.float32]

# (batch, height, width), (levels, rows, columns)
SHAPES = {
    "typical": ((2, 37, 53), (8, 9, 11)),
    "deep": ((1, 40, 45), (33, 3, 4)),
    "several chunks, strips and tiles": ((1, 150, 531), (4, 2, 3)),
    "grid finer than the image": ((3, 5, 7), (16, 28, 28)),
    "pixel centres on vertices": ((1, 4, 6), (3, 9, 13)),
    "one pixel": ((1, 1, 1), (8, 4, 4)),
    "one row": ((1, 1, 257), (8, 4, 4)),
    "one column": ((2, 70, 1), (8, 4, 4)),
    "one level": ((2, 9, 13), (1, 3, 4)),
    "one grid row": ((2, 9, 13), (5, 1, 4)),
    "one grid column": ((2, 9, 13), (5, 3, 1)),
    "one vertex": ((2, 67, 35), (1, 1, 1)),
}

every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
both_grid_kinds = pytest.mark.parametrize("channels", [12, 1])


def need_gpu():
    if not cuda_status().usable:
        pytest.skip(f"CUDA kernels: {cuda_status().reason}")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")


@pytest.fixture(params=[*PATHS, "cuda-on-host", "cuda"])
def native(request):
    """`slice_grid` on one backend, from CPU tensors to CPU tensors."""
    if request.param == "cuda":
        need_gpu()
        yield lambda grids, images, **options: slice_grid(grids.cuda(), images.cuda(), **options).cpu()
    elif request.param == "cuda-on-host":
        yield partial(
            slice_with, Backend(_cpu.cuda_on_host, channels_last=True, launch=lambda _: nullcontext(()))
        )
    elif request.param in SUPPORTED_PATHS:
        with forced_path(request.param):
            yield slice_grid
    else:
        pytest.skip(f"this processor has no {request.param}")


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def random_problem(shape, channels=12, dtype=torch.float32):
    """Results, and the guides of float images, spill over both ends of 0..1."""
    image_size, grid_size = shape
    grids = 0.2 + 0.4 * torch.randn(image_size[0], channels, *grid_size)
    if not dtype.is_floating_point:
        return grids, torch.randint(torch.iinfo(dtype).max + 1, (*image_size, 3)).to(dtype)
    images = 1.8 * torch.rand(*image_size, 3) - 0.4
    # The gradient jumps where the guide crosses a level, so there rounding would decide the test.
    position = images @ torch.tensor(GUIDE_WEIGHTS) * max(grid_size[0] - 1, 1)
    images[(position - position.round()).abs() < 1e-4] += 1e-3
    return grids, images


def gradients(function, grids, images, weights):
    grids, images = (
        grids.detach().requires_grad_(),
        images.detach().requires_grad_(images.is_floating_point()),
    )
    result = function(grids, images)
    return torch.autograd.grad(
        result, [x for x in (grids, images) if x.requires_grad], weights.to(result.dtype)
    )


def reference64(grids, images, **options):
    return slice_grid_torch(grids.double(), images, **options)


def assert_near(actual, expected):
    assert actual.dtype == torch.float32
    tolerance = 2e-5 * expected.abs().max().item() + 1e-7
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


@every_shape
@both_grid_kinds
def test_values_and_gradients_match_the_reference(native, shape, channels):
    grids, images = random_problem(shape, channels)
    expected = reference64(grids, images)
    assert_near(native(grids, images), expected)
    weights = torch.randn(expected.shape)
    for actual, wanted in zip(
        *(gradients(f, grids, images, weights) for f in (native, reference64)), strict=True
    ):
        assert_near(actual, wanted)


@both_grid_kinds
def test_every_pair_of_pixel_types(native, channels):
    for image_type in PIXEL_TYPES:
        grids, images = random_problem(SHAPES["typical"], channels, image_type)
        exact = reference64(grids, images)
        assert_near(native(grids, images), exact)
        weights = torch.randn(exact.shape)
        assert_near(
            gradients(native, grids, images, weights)[0], gradients(reference64, grids, images, weights)[0]
        )
        for result_type in (torch.uint8, torch.uint16):
            white = torch.iinfo(result_type).max
            result = native(grids, images, out_dtype=result_type)
            assert result.dtype == result_type
            assert (result.double() - exact.clamp(0, 1) * white).abs().max() <= 0.5 + 4e-6 * white


@pytest.mark.parametrize("grid_size", [(17, 3, 4), (18, 3, 4), (8, 2, 2), (2, 9, 5), (1, 1, 1)], ids=str)
def test_an_8_bit_photo_with_wide_cells_matches_the_reference(native, grid_size):
    grids, images = random_problem(((2, 70, 267), grid_size), dtype=torch.uint8)
    images[:, 0], images[:, 1] = 0, 255
    exact = 255 * reference64(grids, images).clamp(0, 1)
    assert (native(grids, images, out_dtype=torch.uint8) - exact).abs().max() <= 0.501
    assert not native(grids * torch.nan, images, out_dtype=torch.uint8).any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
def test_the_identity_grid_keeps_every_integer_value(native, dtype):
    values = torch.arange(1 << 16) % (torch.iinfo(dtype).max + 1)
    images = torch.stack([values, values.flip(0), values.roll(12345)], -1).reshape(1, 128, 512, 3).to(dtype)
    grids = torch.eye(3, 4).reshape(1, 12, 1, 1, 1).expand(1, 12, 8, 5, 7)
    assert torch.equal(native(grids, images, out_dtype=dtype), images)


@both_grid_kinds
def test_either_gradient_can_be_had_alone(native, channels):
    problem = random_problem(SHAPES["typical"], channels)
    weights = torch.randn(reference64(*problem).shape)
    for index, expected in enumerate(gradients(reference64, *problem, weights)):
        inputs = [x.clone().requires_grad_(i == index) for i, x in enumerate(problem)]
        native(*inputs).backward(weights)
        assert_near(inputs[index].grad, expected)


@both_grid_kinds
def test_strides_do_not_matter(native, channels):
    grids, images = random_problem(SHAPES["typical"], channels)
    shared_grid = grids[:1].transpose(2, 4).expand(2, -1, -1, -1, -1)
    planar_images = images.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)[:, 1::2, 3:]
    expected = reference64(shared_grid, planar_images)
    assert_near(native(shared_grid, planar_images), expected)
    weights = torch.tensor(0.5).expand(expected.shape)
    both = (gradients(f, shared_grid, planar_images, weights) for f in (native, reference64))
    for actual, wanted in zip(*both, strict=True):
        assert_near(actual, wanted)


@both_grid_kinds
@pytest.mark.parametrize("image_size", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_no_pixels_give_an_empty_result_and_a_zero_gradient(native, channels, image_size):
    grids, images = random_problem((image_size, (4, 3, 3)), channels)
    result = native(grids, images)
    assert result.shape == (*image_size, 3 if channels == 12 else 1)
    grid_grads, image_grads = gradients(native, grids, images, result)
    assert torch.equal(grid_grads, torch.zeros_like(grids))
    assert image_grads.shape == images.shape


@both_grid_kinds
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_bad_pixel_spoils_no_other(native, channels, bad):
    grids, images = random_problem(SHAPES["typical"], channels)
    is_bad = torch.rand(images.shape) < 0.05
    spoilt, good = images.masked_fill(is_bad, bad), ~is_bad.any(-1)
    clean = native(grids, images)
    assert torch.equal(native(grids, spoilt)[good], clean[good])
    weights = torch.randn(clean.shape)
    first, second = (gradients(native, grids, x, weights)[1] for x in (images, spoilt))
    assert torch.equal(first[good], second[good])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
def test_integer_results_saturate_and_nan_is_black(native, dtype):
    white = torch.iinfo(dtype).max
    images = torch.full((1, 2, 45, 3), 0.5)
    for gain, expected in [(1e30, white), (300.0, white), (-1e30, 0), (-2.0, 0), (torch.nan, 0)]:
        result = native(torch.full((1, 12, 2, 2, 2), gain), images, out_dtype=dtype)
        assert result.int().unique().tolist() == [expected]


@both_grid_kinds
def test_cpu_results_do_not_depend_on_the_number_of_threads(channels):
    grids, images = random_problem(((3, 200, 300), (8, 3, 5)), channels)
    weights = torch.randn(slice_grid(grids, images).shape)
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        runs.append([slice_grid(grids, images), *gradients(slice_grid, grids, images, weights)])
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_floats_are_computed_in_float32(dtype):
    grids, images = (x.to(dtype).requires_grad_() for x in random_problem(SHAPES["typical"]))
    with torch.autocast("cpu", torch.bfloat16):
        result = slice_grid(grids, images)
    assert_near(result, reference64(grids, images))
    result.sum().backward()
    assert grids.grad.dtype == images.grad.dtype == dtype


def test_the_reference_puts_vertices_at_the_edges_of_the_image():
    z, y, x = torch.meshgrid(*(torch.linspace(0, 1, n) for n in (3, 4, 5)), indexing="ij")
    grids = torch.zeros(1, 12, 3, 4, 5)
    grids[0, 3], grids[0, 7], grids[0, 11] = x, y, z
    images = torch.tensor([1.0, 0.5, 0.0]).expand(1, 2, 4, 3)
    expected = [[[x, y, 0.299 + 0.587 / 2] for x in (1 / 8, 3 / 8, 5 / 8, 7 / 8)] for y in (1 / 4, 3 / 4)]
    torch.testing.assert_close(slice_grid_torch(grids, images)[0], torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
def test_the_reference_rounds_and_clamps_integers(dtype):
    grids, images = random_problem(SHAPES["typical"], dtype=dtype)
    expected = (reference64(grids, images).clamp(0, 1) * torch.iinfo(dtype).max).round()
    assert torch.equal(reference64(grids, images, out_dtype=dtype).double(), expected)


@pytest.mark.parametrize(
    ("grids", "images", "message"),
    [
        ((1, 9, 2, 2, 2), (1, 4, 4, 3), "grids must be"),
        ((1, 12, 0, 2, 2), (1, 4, 4, 3), "grids must be"),
        ((12, 2, 2, 2), (1, 4, 4, 3), "grids must be"),
        ((1, 12, 2, 2, 2), (1, 3, 4, 4), "images must be"),
        ((2, 12, 2, 2, 2), (3, 4, 4, 3), "3 images and 2 grids"),
        ((1, 12, 256, 256, 256), (1, 4, 4, 3), "at most 4194304 vertices"),
        ((1, 12, 2, 2, 2), (1, 1, 1 << 24, 3), "at most 8388608 pixels a side"),
    ],
)
def test_wrong_shapes_are_refused(grids, images, message):
    with pytest.raises(ValueError, match=message):
        slice_grid(torch.zeros(()).expand(grids), torch.zeros(()).expand(images))


def test_wrong_types_and_mixed_devices_are_refused():
    grids, images = random_problem(SHAPES["one pixel"])
    with pytest.raises(TypeError, match="not int32"):
        slice_grid(grids, images.int())
    with pytest.raises(TypeError, match="not float16"):
        slice_grid(grids, images, out_dtype=torch.float16)
    with pytest.raises(ValueError, match="grids are on meta"):
        slice_grid(grids.to("meta"), images)


def test_a_device_without_kernels_runs_the_reference():
    grids, images = (x.to("meta") for x in random_problem(SHAPES["typical"]))
    result = slice_grid(grids, images)
    assert (result.shape, result.device) == (images.shape, images.device)


def test_cuda_work_is_ordered_on_the_current_stream_of_the_tensors_device():
    need_gpu()
    grids, images = random_problem(SHAPES["typical"])
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        grids_there, images_there = grids.to(device), images.to(device)
        late_images = torch.zeros_like(images_there)
        busy = torch.ones(8192, 8192, device=device)
        late_images += images_there + 0 * (busy @ busy)[0, 0]
        result = slice_grid(grids_there, late_images).cpu()
    assert_near(result, reference64(grids, images))
