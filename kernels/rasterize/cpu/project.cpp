// Turns Gaussians into splats, and the splats' sums into gradients, eight at a time.
// Compiled once per CPU path.
//
// With W the camera's rotation, J the Jacobian of the perspective, R the Gaussian's rotation and S its
// scales, the splat's covariance is M M^T + blur, where M = J W R S is 2 x 3.
#include "../../native/lane_rows.h"
#include "harmonics.h"
#include "stages.h"

namespace chroma3d::rasterize::CPU_PATH {
namespace {

using namespace lanes;

constexpr float two_ln2 = 1.38629436f;
constexpr int splat_floats = sizeof(Splat) / sizeof(float), sums_floats = sizeof(Sums) / sizeof(float);

using Vector = Lanes[3];

KERNEL_INLINE Lanes dot(const Vector& a, const Vector& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

// Ids that can be read eight at a time: `pad` repeats the last one.
struct IdList {
    int count = 0;
    uint32_t ids[batch_size + lane_count];

    void add_if(bool wanted, uint32_t id) { ids[count] = id, count += wanted; }
    void pad() {
        for (int i = 0; count > 0 && i < lane_count; ++i) ids[count + i] = ids[count - 1];
    }
};

// Eight Gaussians in the camera's frame.
struct Projection {
    Vector mean;
    Lanes depth, inverse_depth;
    Lanes slope[2], clamped_slope[2];  // x / z and y / z
    Lanes quat[4], inverse_quat_length;
    Vector rotation[3], scales;
    Vector jw[2], m[2];
    Lanes opacity, transparency;

    Projection(const Scene& scene, const uint32_t* ids) {
        place(scene, ids);
        rotate(scene, ids);
        load_rows<3>(scene.gaussians.log_scales, 3, ids, scales);
        for (Lanes& scale : scales) scale = exponential(scale);
        const auto& w = scene.world_to_camera;
        for (int i = 0; i < 2; ++i) {
            const Lanes zoom = (i ? scene.fy : scene.fx) * inverse_depth;
            for (int j = 0; j < 3; ++j) jw[i][j] = zoom * (w[i][j] - clamped_slope[i] * w[2][j]);
            for (int j = 0; j < 3; ++j)
                m[i][j] = scales[j] * dot(jw[i], {rotation[0][j], rotation[1][j], rotation[2][j]});
        }
        Lanes logit;
        load_rows<1>(scene.gaussians.opacity_logits, 1, ids, &logit);
        const Lanes odds_against = exponential(-logit);
        opacity = 1 / (1 + odds_against);
        transparency = odds_against * opacity;
    }

    void place(const Scene& scene, const uint32_t* ids) {
        load_rows<3>(scene.gaussians.means, 3, ids, mean);
        const auto along = [&](const float (&row)[4]) {
            return dot({row[0], row[1], row[2]}, mean) + row[3];
        };
        depth = along(scene.world_to_camera[2]);
        inverse_depth = 1 / depth;
        for (int i = 0; i < 2; ++i) {
            const float focal = i ? scene.fy : scene.fx, centre = i ? scene.cy : scene.cx;
            const float size = float(i ? scene.height : scene.width), margin = frustum_margin * size;
            slope[i] = along(scene.world_to_camera[i]) * inverse_depth;
            clamped_slope[i] = clamp(slope[i], (-margin - centre) / focal, (size + margin - centre) / focal);
        }
    }

    void rotate(const Scene& scene, const uint32_t* ids) {
        load_rows<4>(scene.gaussians.quats_wxyz, 4, ids, quat);
        Lanes &w = quat[0], &x = quat[1], &y = quat[2], &z = quat[3];
        inverse_quat_length = 1 / square_root(w * w + x * x + y * y + z * z);
        for (Lanes& part : quat) part = part * inverse_quat_length;
        auto& r = rotation;
        r[0][0] = 1 - 2 * (y * y + z * z), r[0][1] = 2 * (x * y - w * z), r[0][2] = 2 * (x * z + w * y);
        r[1][0] = 2 * (x * y + w * z), r[1][1] = 1 - 2 * (x * x + z * z), r[1][2] = 2 * (y * z - w * x);
        r[2][0] = 2 * (x * z - w * y), r[2][1] = 2 * (y * z + w * x), r[2][2] = 1 - 2 * (x * x + y * y);
    }
};

// From the camera to eight Gaussians.
struct Rays {
    Vector direction;
    Lanes inverse_length;

    Rays(const Scene& scene, const Vector& mean) {
        const auto& w = scene.world_to_camera;
        for (int j = 0; j < 3; ++j)
            direction[j] = mean[j] + (w[0][j] * w[0][3] + w[1][j] * w[1][3] + w[2][j] * w[2][3]);
        inverse_length = 1 / square_root(dot(direction, direction));
        for (Lanes& part : direction) part = part * inverse_length;
    }
};

// Writes the shapes and boxes of eight splats, and whether each reaches a pixel's centre.
// Every NaN fails one of the comparisons.
void shape_splats(const Scene& scene, const uint32_t* ids, Splat* splats, TileBox* boxes, int32_t* in_view) {
    const Projection p(scene, ids);
    const auto& m = p.m;
    const Lanes variance[2] = {dot(m[0], m[0]) + blur, dot(m[1], m[1]) + blur};
    const Vector cross = {m[0][1] * m[1][2] - m[0][2] * m[1][1], m[0][2] * m[1][0] - m[0][0] * m[1][2],
                          m[0][0] * m[1][1] - m[0][1] * m[1][0]};
    const Lanes determinant = dot(cross, cross) + blur * (variance[0] + variance[1] - blur);  // never cancels
    const Lanes a = square_root(variance[1] / (two_ln2 * determinant));
    const Lanes b = -a * dot(m[0], m[1]) / variance[1], c = square_root(1 / two_ln2 / variance[1]);
    const Lanes centre[2] = {p.slope[0] * scene.fx + scene.cx, p.slope[1] * scene.fy + scene.cy};
    const Lanes log2_opacity = logarithm2(p.opacity);
    const Lanes shape[6] = {centre[0], centre[1], a, b, c, log2_opacity};
    store_rows<6>(&splats->x, splat_floats, ids, shape);

    Lanes seen = (p.depth >= near_plane) & (p.depth <= far_plane) & (p.opacity >= 1 / 255.0f) &
                 is_finite(determinant) & is_finite(centre[0] + centre[1]);
    int32_t ends[4][lane_count];
    for (int i = 0; i < 2; ++i) {
        const Lanes radius = square_root(two_ln2 * (log2_opacity - log2_min_alpha) * variance[i]);
        const Lanes first = greater(0, centre[i] - radius + 0.499f);  // pixels, when rounded down
        const Lanes last = lesser(float(i ? scene.height : scene.width) - 0.5f, centre[i] + radius - 0.499f);
        seen = seen & (first < last + 1) & (last >= 0);
        seen = seen & (value_of_bits(truncate_to_bits(seen & first)) <= last);
        const float per_pixel = 1.0f / (i ? tile_height : tile_width);
        store(ends[2 * i], truncate_to_bits(seen & (first * per_pixel)));
        store(ends[2 * i + 1], truncate_to_bits(seen & (last * per_pixel)));
    }
    store(in_view, seen);
    float depths[lane_count];
    store(depths, p.depth);
    for (int i = 0; i < lane_count; ++i) {
        splats[ids[i]].depth = depths[i];
        boxes[ids[i]] = {uint16_t(ends[0][i]), uint16_t(ends[1][i] + 1), uint16_t(ends[2][i]),
                         uint16_t(ends[3][i] + 1)};
    }
}

// Writes the colours of eight splats, and whether each is finite.
template <int degree>
void colour_splats(const Scene& scene, const uint32_t* ids, Splat* splats, int32_t* finite) {
    Vector rgb;
    load_rows<3>(scene.gaussians.sh_dc, 3, ids, rgb);
    for (Lanes& channel : rgb) channel = channel * sh_constant + 0.5f;
    if constexpr (degree > 0) {
        constexpr int count = rest_count_of(degree);
        Vector mean;
        Lanes basis[count], rest[3 * count];
        load_rows<3>(scene.gaussians.means, 3, ids, mean);
        harmonics<degree>(Rays(scene, mean).direction, basis);
        load_rows<3 * count>(scene.gaussians.sh_rest, 3 * scene.rest_count, ids, rest);
        for (int k = 0; k < count; ++k)
            for (int i = 0; i < 3; ++i) rgb[i] += basis[k] * rest[3 * k + i];
    }
    store(finite, is_finite(rgb[0] + rgb[1] + rgb[2]));
    for (Lanes& channel : rgb) channel = greater(channel, 0);
    store_rows<3>(splats->rgb, splat_floats, ids, rgb);
}

int forward(const Scene& scene, int64_t begin, int64_t end, Splat* splats, TileBox* boxes, DepthKey* keys) {
    IdList all, shaped;
    for (int64_t id = begin; id < end; ++id) all.add_if(true, uint32_t(id));
    all.pad();
    int32_t passed[batch_size];
    for (int i = 0; i < all.count; i += lane_count)
        shape_splats(scene, all.ids + i, splats, boxes, passed + i);
    for (int i = 0; i < all.count; ++i) shaped.add_if(passed[i], all.ids[i]);
    shaped.pad();

    constexpr decltype(&colour_splats<0>) colour_by_degree[] = {colour_splats<0>, colour_splats<1>,
                                                                colour_splats<2>, colour_splats<3>};
    for (int i = 0; i < shaped.count; i += lane_count)
        colour_by_degree[scene.sh_degree](scene, shaped.ids + i, splats, passed + i);
    int count = 0;
    for (int i = 0; i < shaped.count; ++i) {
        keys[count].id = shaped.ids[i];
        std::memcpy(&keys[count].depth_bits, &splats[shaped.ids[i]].depth, sizeof(float));
        count += passed[i] != 0;
    }
    return count;
}

template <int count>
KERNEL_INLINE void store_wanted(float* table, const uint32_t* ids, const Lanes* columns) {
    if (table) store_rows<count>(table, count, ids, columns);
}

// Stores the gradients of the harmonics, and gives that of the vector from the camera to the mean.
template <int degree>
void colour_backward(const Scene& scene, const uint32_t* ids, const Vector& mean, const Vector& rgb_grad,
                     const Gradients& grads, Vector& ray_grad) {
    const Vector dc_grad = {rgb_grad[0] * sh_constant, rgb_grad[1] * sh_constant, rgb_grad[2] * sh_constant};
    store_wanted<3>(grads.gaussians.sh_dc, ids, dc_grad);
    for (Lanes& part : ray_grad) part = 0;
    if constexpr (degree > 0) {
        constexpr int count = rest_count_of(degree);
        const Rays rays(scene, mean);
        Lanes basis[count], basis_grad[count], rest[3 * count];
        harmonics<degree>(rays.direction, basis);
        load_rows<3 * count>(scene.gaussians.sh_rest, 3 * scene.rest_count, ids, rest);
        for (int k = 0; k < count; ++k) {
            basis_grad[k] = dot(rgb_grad, {rest[3 * k], rest[3 * k + 1], rest[3 * k + 2]});
            for (int i = 0; i < 3; ++i) rest[3 * k + i] = basis[k] * rgb_grad[i];
        }
        if (grads.gaussians.sh_rest)
            store_rows<3 * count>(grads.gaussians.sh_rest, 3 * scene.rest_count, ids, rest);
        harmonics_backward<degree>(rays.direction, basis_grad, ray_grad);
        const Lanes radial = dot(ray_grad, rays.direction);
        for (int j = 0; j < 3; ++j)
            ray_grad[j] = (ray_grad[j] - radial * rays.direction[j]) * rays.inverse_length;
    }
}

// Stores the gradients of the scales and the quaternion, and gives that of J W.
void shape_backward(const Projection& p, const uint32_t* ids, const Vector (&m_grad)[2],
                    const Gradients& grads, Vector (&jw_grad)[2]) {
    Vector log_scale_grad, unscaled[2], r[3];  // r is the rotation's gradient
    for (int j = 0; j < 3; ++j) {
        log_scale_grad[j] = m_grad[0][j] * p.m[0][j] + m_grad[1][j] * p.m[1][j];
        for (int i = 0; i < 2; ++i) unscaled[i][j] = m_grad[i][j] * p.scales[j];
        for (int k = 0; k < 3; ++k) r[k][j] = p.jw[0][k] * unscaled[0][j] + p.jw[1][k] * unscaled[1][j];
    }
    for (int i = 0; i < 2; ++i)
        for (int k = 0; k < 3; ++k) jw_grad[i][k] = dot(unscaled[i], p.rotation[k]);
    store_wanted<3>(grads.gaussians.log_scales, ids, log_scale_grad);

    const Lanes w = p.quat[0], x = p.quat[1], y = p.quat[2], z = p.quat[3];
    const Vector twist = {r[2][1] - r[1][2], r[0][2] - r[2][0], r[1][0] - r[0][1]};
    const Lanes xy = r[0][1] + r[1][0], xz = r[0][2] + r[2][0], yz = r[1][2] + r[2][1];
    Lanes quat_grad[4] = {dot(twist, {x, y, z}), w * twist[0] + y * xy + z * xz - 2 * x * (r[1][1] + r[2][2]),
                          w * twist[1] + x * xy + z * yz - 2 * y * (r[0][0] + r[2][2]),
                          w * twist[2] + x * xz + y * yz - 2 * z * (r[0][0] + r[1][1])};
    const Lanes radial = w * quat_grad[0] + x * quat_grad[1] + y * quat_grad[2] + z * quat_grad[3];
    for (int i = 0; i < 4; ++i)
        quat_grad[i] = (quat_grad[i] - radial * p.quat[i]) * 2 * p.inverse_quat_length;
    store_wanted<4>(grads.gaussians.quats_wxyz, ids, quat_grad);
}

// Stores all the gradients of eight Gaussians, and gives each one's share of the pose's.
void gaussians_backward(const Scene& scene, const uint32_t* ids, const Splat* splats, const Sums* all_sums,
                        const Gradients& grads, Lanes (*pose_grad)[4]) {
    Lanes splat[7], sums[14];
    load_rows<7>(&splats->a, splat_floats, ids, splat);
    load_rows<14>(&all_sums->q, sums_floats, ids, sums);
    const auto& [a, b, c, log2_opacity, red, green, blue] = splat;
    const auto& [q, qu, qv, coverage, quu, quv, qvv, depth_grad, red_grad, green_grad, blue_grad, unused,
                 abs_x, abs_y] = sums;
    const Projection p(scene, ids);

    const Lanes logit_grad = q * p.transparency;
    const Lanes screen_gradient = two_ln2 * square_root(a * abs_x * (a * abs_x) + abs_y * abs_y);
    store_wanted<1>(grads.gaussians.opacity_logits, ids, &logit_grad);
    store_wanted<1>(grads.screen_gradient, ids, &screen_gradient);

    constexpr decltype(&colour_backward<0>) colour_by_degree[] = {colour_backward<0>, colour_backward<1>,
                                                                  colour_backward<2>, colour_backward<3>};
    const Vector rgb_grad = {(red > 0) & red_grad, (green > 0) & green_grad, (blue > 0) & blue_grad};
    Vector ray_grad;
    colour_by_degree[scene.sh_degree](scene, ids, p.mean, rgb_grad, grads, ray_grad);

    // With L = [a b; 0 c] and Q = [quu quv; quv qvv], M's gradient is (2 ln 2)^2 L^T Q L M.
    Vector m_grad[2], jw_grad[2];
    for (int j = 0; j < 3; ++j) {
        const Lanes u = two_ln2 * two_ln2 * (a * p.m[0][j] + b * p.m[1][j]);
        const Lanes v = two_ln2 * two_ln2 * c * p.m[1][j];
        const Lanes u_grad = quu * u + quv * v, v_grad = quv * u + qvv * v;
        m_grad[0][j] = a * u_grad, m_grad[1][j] = b * u_grad + c * v_grad;
    }
    shape_backward(p, ids, m_grad, grads, jw_grad);

    const auto& w = scene.world_to_camera;
    const Lanes centre_grad[2] = {two_ln2 * a * qu, two_ln2 * (b * qu + c * qv)};
    Lanes zoom[2];
    Vector position_grad;  // in the camera's frame
    position_grad[2] = depth_grad;
    for (int i = 0; i < 2; ++i) {
        zoom[i] = (i ? scene.fy : scene.fx) * p.inverse_depth;
        const Lanes clamped = magnitude(p.slope[i] - p.clamped_slope[i]) > 0;
        const Lanes through_jacobian = p.inverse_depth * dot(jw_grad[i], {w[2][0], w[2][1], w[2][2]});
        position_grad[i] = zoom[i] * (centre_grad[i] - unless(clamped, through_jacobian));
        position_grad[2] += -p.slope[i] * position_grad[i] - p.inverse_depth * dot(jw_grad[i], p.jw[i]);
    }
    Vector mean_grad;
    for (int j = 0; j < 3; ++j) mean_grad[j] = ray_grad[j] + dot(position_grad, {w[0][j], w[1][j], w[2][j]});
    store_wanted<3>(grads.gaussians.means, ids, mean_grad);

    if (!pose_grad) return;
    for (int j = 0; j < 3; ++j) {
        const Lanes x = zoom[0] * jw_grad[0][j], y = zoom[1] * jw_grad[1][j];
        const Vector through_jacobian = {x, y, -p.clamped_slope[0] * x - p.clamped_slope[1] * y};
        for (int i = 0; i < 3; ++i)
            pose_grad[i][j] = through_jacobian[i] + position_grad[i] * p.mean[j] + w[i][3] * ray_grad[j];
        pose_grad[j][3] = position_grad[j] + dot(ray_grad, {w[j][0], w[j][1], w[j][2]});
    }
}

void backward(const Scene& scene, int64_t begin, int64_t end, const Splat* splats, const Sums* sums,
              const Gradients& grads, float* pose_grad) {
    const auto clear = [&](float* table, int64_t width) {
        if (table) std::memset(table + begin * width, 0, (end - begin) * width * sizeof(float));
    };
    const Parameters<float>& g = grads.gaussians;
    clear(g.means, 3), clear(g.quats_wxyz, 4), clear(g.log_scales, 3), clear(g.opacity_logits, 1);
    clear(g.sh_dc, 3), clear(g.sh_rest, 3 * scene.rest_count), clear(grads.screen_gradient, 1);

    IdList seen;
    for (int64_t id = begin; id < end; ++id) {
        const float coverage = sums[id].coverage;
        seen.add_if(coverage > 0, uint32_t(id));
        if (grads.visible) grads.visible[id] = coverage > 0;
        if (grads.coverage) grads.coverage[id] = coverage;
    }
    seen.pad();

    constexpr float lane_numbers[lane_count] = {0, 1, 2, 3, 4, 5, 6, 7};
    Lanes share[3][4], total[12];
    for (Lanes& part : total) part = 0;
    for (int i = 0; i < seen.count; i += lane_count) {
        gaussians_backward(scene, seen.ids + i, splats, sums, grads, pose_grad ? share : nullptr);
        const Lanes not_padding = load(lane_numbers) < float(seen.count - i);
        for (int k = 0; pose_grad && k < 12; ++k) total[k] += not_padding & share[k / 4][k % 4];
    }
    for (int k = 0; pose_grad && k < 12; ++k) pose_grad[k] = sum(total[k]);
}

}  // namespace

const ProjectKernels project_kernels = {forward, backward};

}  // namespace chroma3d::rasterize::CPU_PATH
