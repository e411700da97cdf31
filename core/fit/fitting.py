"""The fit, a step at a time. docs/fitting.md explains the method."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from ...kernels.rasterize.inputs import Camera, Splats
from ...kernels.rasterize.render import Usage, rasterize
from ..render.drawing import Picture, draw
from ..scene.views import Capture
from ..workers import Workers
from .backdrop import paint_backdrop
from .carving import find_floaters
from .cloud import Cloud
from .comparing import compare, hear
from .pinhole import reduced
from .seeding import seed
from .settings import FitSettings
from .shots import Shots
from .survey import SIDE, survey
from .targets import Target, Verdict, target_of
from .transients import find_crowd, find_transients

# Times are shares of the whole fit.
FULL_SIZE_FROM = 0.4
FEATURES_FROM = 0.2
HARMONICS_FROM = 0.5
POSES_FROM = 0.1
GROWTH_FROM, GROWTH_UNTIL, REGROWTHS = 0.1, 0.7, 15
REVIEWS = (0.01, 0.04, 0.1, 0.2, 0.3, 0.45, 0.65)  # of the transients
DEPTH_WEIGHTS = (0.02, 0.004)  # at the first step and the last
REFERENCE_SHARE = 0.08
MOST_FEATURES = 8
DOME_SHARE, MOST_DOME = 0.1, 2000  # of the budget, and in all
_RESTRAIN_EVERY = 8  # steps


@dataclass(frozen=True)
class Fitted:
    splats: Splats  # in the reference's look, on the CPU
    features: Tensor  # [G, K]
    looks: Tensor  # [V, 4 + K, 3]
    cameras: tuple[Camera, ...]
    transients: tuple[np.ndarray, ...]  # [h, w] bool for each view, at its size


class Fit:
    """Each step depends only on `state()`, so a restored fit ends exactly as an unbroken one."""

    def __init__(
        self, capture: Capture, reference: int | None, settings: FitSettings, device: torch.device
    ) -> None:
        self._views, self._reference, self._settings, self._device = capture.views, reference, settings, device
        self._workers = Workers(torch.get_num_threads())
        self.step_count, self.steps_done = settings.steps, 0
        count = len(capture.views)
        self._survey = survey(capture, self._workers)
        feature_count = min(count // 4 + 1, MOST_FEATURES)
        pixel_angle = 1 / float(np.median([view.camera.fx for view in capture.views]))
        dome_count = min(int(DOME_SHARE * settings.gaussians), MOST_DOME)
        self._backdrop = paint_backdrop(self._survey, dome_count, reference)
        self._behind = [self._backdrop.behind(view.camera, found) for view, found in zip(self._views, self._survey.maps, strict=True)]
        budget = settings.gaussians - dome_count
        seeds = seed(self._survey, budget)
        self._first_count = len(seeds.splats)
        self._cloud = Cloud(seeds, settings.degree_for(count), feature_count, pixel_angle, device)
        self._shots = Shots(count, reference, feature_count, self._survey.distance, device, settings.seed)
        self._verdicts = [Verdict(np.zeros_like(m.valid), np.zeros_like(m.depth)) for m in self._survey.maps]
        self._targets: dict[int, Target] = {}
        self._order = _viewing_order(count, reference, settings)
        self._reviews = {self._step_at(time) for time in REVIEWS}
        times = np.linspace(GROWTH_FROM, GROWTH_UNTIL, REGROWTHS)
        counts = np.linspace(self._first_count, budget, REGROWTHS + 1)[1:]
        self._regrowths = {self._step_at(time): int(count) for time, count in zip(times, counts, strict=True)}

    def step(self) -> None:
        step, progress = self.steps_done, self.steps_done / self.step_count
        if step in self._reviews:
            self._review_transients()
        if step in self._reviews or step == self._step_at(FULL_SIZE_FROM):
            self._targets.clear()
        view = int(self._order[step])
        target, usage = self._target(view), Usage()
        camera = target.camera
        if self._settings.refine_poses and progress >= POSES_FROM:
            camera = self._shots.corrected(camera, view)
        look = self._look(view)
        splats = self._cloud.in_look(look)
        rendering = rasterize(splats, camera, sh_degree=None if progress >= HARMONICS_FROM else 0, usage=usage)
        first, last = DEPTH_WEIGHTS
        target.loss(rendering, first + (last - first) * progress).backward()

        self._cloud.descend(usage, step + 1, progress)
        self._shots.descend(view, progress)
        if step in self._regrowths:
            self._cloud.regrow(self._regrowths[step], self._floaters())
        if step % _RESTRAIN_EVERY == 0:
            self._cloud.restrain(progress)
        self.steps_done += 1

    def state(self) -> dict[str, Tensor]:
        masks = {
            f"{name}.{view}": torch.from_numpy(array)
            for view, verdict in enumerate(self._verdicts)
            for name, array in vars(verdict).items()
        }
        return self._cloud.state() | self._shots.state() | masks | {"step": torch.tensor(self.steps_done)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._cloud.restore(state)
        self._shots.restore(state)
        self._verdicts = [
            Verdict(state[f"transients.{view}"].numpy(), state[f"doubt.{view}"].numpy())
            for view in range(len(self._views))
        ]
        self._targets.clear()
        self.steps_done = int(state["step"])

    @torch.no_grad()
    def result(self) -> Fitted:
        splats = self._cloud.splats().map(lambda rows: rows.detach().cpu())
        cameras = [self._camera(view) for view in range(len(self._views))]
        masks = (
            cv2.resize(verdict.transients.astype(np.float32), (camera.width, camera.height)) > 0.5
            for verdict, camera in zip(self._verdicts, cameras, strict=True)
        )
        features, looks = self._cloud.features.detach().cpu(), self._shots.looks.detach().cpu()
        sky, sky_features = self._backdrop.splats, self._backdrop.features_for(looks)
        sky = replace(sky, sh_rest=torch.zeros(len(sky), *splats.sh_rest.shape[1:]))
        splats = Splats(*map(torch.cat, zip(vars(splats).values(), vars(sky).values(), strict=True)))
        features = torch.cat([features, sky_features])
        return Fitted(splats, features, looks, tuple(cameras), tuple(masks))

    def _step_at(self, time: float) -> int:
        return int(time * self.step_count)

    def _target(self, view: int) -> Target:
        if view not in self._targets:
            photo, found = self._views[view], self._survey.maps[view]
            side = max(photo.rgb.shape[:2]) / (1 if self.steps_done >= self._step_at(FULL_SIZE_FROM) else 2)
            self._targets[view] = target_of(photo, found, self._behind[view], self._verdicts[view], side, self.steps_done >= self._step_at(FULL_SIZE_FROM), self._device)
        return self._targets[view]

    def _look(self, view: int) -> Tensor:
        """Features come in late, once the transients are found, or they would learn to paint them."""
        look = self._shots.looks[view]
        return look if self.steps_done >= self._step_at(FEATURES_FROM) else look[:4]

    def _picture(self, view: int) -> Picture:
        camera, look = reduced(self._camera(view), SIDE), self._look(view)
        scene = draw(self._cloud.in_look(look), camera)
        behind = self._behind[view] / np.float32(255)
        return replace(scene, rgb=scene.rgb + (1 - scene.alpha[..., None]) * behind)

    @torch.no_grad()
    def _camera(self, view: int) -> Camera:
        camera = self._views[view].camera
        if not self._settings.refine_poses:
            return camera
        return replace(camera, world_to_camera=self._shots.corrected(camera, view).world_to_camera.cpu())

    @torch.no_grad()
    def _review_transients(self) -> None:
        comparisons = [
            compare(found, self._picture(view), self._survey.up)
            for view, found in enumerate(self._survey.maps)
        ]

        def judge(view: int) -> Verdict:
            own = comparisons[view]
            testimony = hear(own, [comparisons[other] for other in self._survey.neighbours[view]])
            transients = find_transients(own.error, testimony)
            if self._survey.outdoors:
                transients |= find_crowd(own.found.rgb, own.found.pinhole.elevations(self._survey.up), testimony.doubt)
            return Verdict(transients, testimony.doubt)

        self._verdicts = list(self._workers.map(judge, range(len(comparisons))))

    @torch.no_grad()
    def _floaters(self) -> Tensor:
        means = self._cloud.splats().means.cpu().numpy()
        return torch.from_numpy(find_floaters(means, self._survey.maps, [v.transients for v in self._verdicts])).to(self._device)


def _viewing_order(count: int, reference: int | None, settings: FitSettings) -> np.ndarray:
    """[steps] views, in shuffled rounds. The reference comes more often, as it alone fixes the colours."""
    random = np.random.default_rng(settings.seed)
    one_round = [*range(count), *([] if reference is None else [reference] * int(REFERENCE_SHARE * count))]
    return np.concatenate([random.permutation(one_round) for _ in range(settings.steps // count + 1)])
