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
from ..scene.looks import with_look
from ..scene.views import Capture, View
from ..workers import Workers
from .adjustments import Adjustments
from .adopting import adopt
from .backdrop import dome_size, paint_backdrop
from .carving import find_floaters
from .cloud import Cloud
from .filling import fill_in
from .grading import Grading
from .pinhole import reduced
from .review import Verdict, review
from .schedule import FEATURES_FROM, FULL_SIZE_FROM, HARMONICS_FROM, POSES_FROM, Schedule
from .seeding import seed
from .settings import FitSettings, feature_count
from .survey import SIDE, survey
from .targets import Target, target_of


@dataclass(frozen=True)
class Fitted:
    splats: Splats  # in the reference's look, on the CPU
    features: Tensor  # [G, K]
    looks: Tensor  # [V, 4 + K, 3]
    cameras: tuple[Camera, ...]
    transients: tuple[np.ndarray, ...]  # [h, w] bool for each view, at its size
    up: np.ndarray  # [3]


class Fit:
    """A step depends only on the inputs and `state()`, so a restored fit ends as an unbroken one does."""

    def __init__(
        self,
        capture: Capture,
        reference: int | None,
        settings: FitSettings,
        device: torch.device,
        *,
        progress: bool = False,
    ) -> None:
        """Without a `reference` among the views, the scene gets their mean look."""
        self.step_count, self.steps_done = settings.steps, 0
        self._views, self._settings, self._device = tuple(map(_painted_over, capture.views)), settings, device
        self._workers = Workers(torch.get_num_threads(), progress)
        self._survey = found = survey(replace(capture, views=self._views), self._workers)
        self._backdrop = paint_backdrop(found, dome_size(settings.gaussians), reference)
        self._behind = [
            self._backdrop.behind(view.camera, m) for view, m in zip(self._views, found.maps, strict=True)
        ]

        count, budget = len(self._views), settings.gaussians - len(self._backdrop.splats)
        pixel_angle = 1 / float(np.median([view.camera.fx for view in self._views]))
        seeds = seed(found, budget, None if capture.start is None else adopt(capture.start, found, budget))
        self._cloud = Cloud(seeds, settings.degree_for(count), feature_count(count), pixel_angle, device)
        self._adjustments = Adjustments(count, reference, found.distance, device, settings.seed)
        self._grading = Grading(count, device) if settings.appearance == "grids" else None
        self._schedule = Schedule(settings, count, reference, (len(self._cloud), budget))
        self._verdicts = [Verdict.trusting(depth_map.pinhole.shape) for depth_map in found.maps]
        self._targets: dict[tuple[int, bool], Target] = {}

    def step(self) -> None:
        step, progress = self.steps_done, self.steps_done / self.step_count
        if step in self._schedule.reviews:
            self._verdicts = review(self._survey, map(self._picture, range(len(self._views))), self._workers)
            self._targets.clear()

        view = self._schedule.views[step]
        target, usage = self._target(view), Usage()
        camera = self._posed(target.camera, view)
        rendering = rasterize(self._splats_for(view), camera, usage=usage)
        if self._grading:
            rendering = self._grading.applied(rendering, view)
            self._grading.roughness(view).backward()
        target.loss(rendering, progress).backward()
        self._cloud.descend(usage, step + 1, progress)
        self._adjustments.descend(view, progress)
        if self._grading:
            self._grading.descend(view, self._adjustments.visits(view), progress)

        if step in self._schedule.regrowths:
            self._cloud.regrow(self._schedule.regrowths[step], self._survivors())
        self.steps_done += 1

    def state(self) -> dict[str, Tensor]:
        verdicts = {
            f"{name}.{view}": torch.from_numpy(array)
            for view, verdict in enumerate(self._verdicts)
            for name, array in vars(verdict).items()
        }
        return (
            self._cloud.state()
            | self._adjustments.state()
            | (self._grading.state() if self._grading else {})
            | verdicts
            | {"step": torch.tensor(self.steps_done)}
        )

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._cloud.restore(state)
        self._adjustments.restore(state)
        if self._grading:
            self._grading.restore(state)
        self._verdicts = [
            Verdict(state[f"transients.{view}"].numpy(), state[f"doubt.{view}"].numpy())
            for view in range(len(self._views))
        ]
        self._targets.clear()
        self.steps_done = int(state["step"])

    @torch.no_grad()
    def result(self) -> Fitted:
        kept = self._survivors()
        if self._schedule.ends_with_every_view and self.steps_done == self.step_count:
            kept &= self._cloud.sighted()
        solid, looks = self._cloud.splats().map(lambda rows: rows[kept].cpu()), self._adjustments.looks.cpu()
        dome = self._backdrop.splats
        dome = replace(dome, sh_rest=torch.zeros(len(dome), *solid.sh_rest.shape[1:]))
        cameras = [self._posed(photo.camera, view) for view, photo in enumerate(self._views)]
        return Fitted(
            splats=solid.joined(dome),
            features=torch.cat([self._cloud.features[kept].cpu(), self._backdrop.features_for(looks)]),
            looks=looks.detach().clone(),
            cameras=tuple(
                replace(camera, world_to_camera=camera.world_to_camera.cpu()) for camera in cameras
            ),
            transients=tuple(
                cv2.resize(verdict.transients.astype(np.float32), (camera.width, camera.height)) > 0.5
                for verdict, camera in zip(self._verdicts, cameras, strict=True)
            ),
            up=self._survey.up,
        )

    def _reached(self, time: float) -> bool:
        return self.steps_done >= self._schedule.step_at(time)

    def _target(self, view: int) -> Target:
        key = view, self._reached(FULL_SIZE_FROM)
        if key not in self._targets:
            self._targets[key] = target_of(
                self._views[view],
                self._survey.maps[view],
                self._behind[view],
                self._verdicts[view],
                full=key[1],
            ).to(self._device)
        return self._targets[key]

    def _splats_for(self, view: int) -> Splats:
        splats = self._cloud.splats(harmonics=self._reached(HARMONICS_FROM))
        if self._settings.appearance != "looks":
            return splats
        look = self._adjustments.looks[view]
        if self._reached(FEATURES_FROM):
            return with_look(splats, self._cloud.features, look)
        return with_look(splats, None, look[:4])

    def _posed(self, camera: Camera, view: int) -> Camera:
        is_free = self._settings.refine_poses and self._reached(POSES_FROM)
        return self._adjustments.corrected(camera, view) if is_free else camera

    @torch.no_grad()
    def _picture(self, view: int) -> Picture:
        camera = self._posed(reduced(self._views[view].camera, SIDE), view)
        scene = draw(self._splats_for(view), camera)
        return replace(scene, rgb=scene.rgb + (1 - scene.alpha[..., None]) / 255 * self._behind[view])

    @torch.no_grad()
    def _survivors(self) -> Tensor:
        """[G] bool."""
        means = self._cloud.splats().means.cpu().numpy()
        floaters = find_floaters(means, self._survey.maps, [verdict.transients for verdict in self._verdicts])
        return self._cloud.substantial() & ~torch.from_numpy(floaters).to(self._device)


def _painted_over(view: View) -> View:
    """Masked pixels take their surroundings' colours, so that no filter can pick up what they hide."""
    if view.valid is None:
        return view
    rgb = fill_in(view.rgb.astype(np.float32), view.valid.astype(np.float32))
    return replace(view, rgb=rgb.round().astype(np.uint8))
