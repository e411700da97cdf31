"""One browser tab: its own copy of the scene, its cameras and its controls.

Names of files go only into viser's labels, lists and notices, which are plain text; never into Markdown.
"""

import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats
from ..errors import Chroma3dError
from ..scene.ply import write_ply
from ..scene.remarks import Remarks
from .stage import DISTANCE, Stage

if TYPE_CHECKING:
    import viser

_MOST_FRUSTUMS = 200  # more would slow the page; the list has every photo
_FRUSTUM_COLOUR = (255, 190, 60)
_ORBIT, _FLY = "Orbit", "Fly"
_PIVOT_AHEAD = {_ORBIT: DISTANCE, _FLY: DISTANCE / 100}
_ORIGINAL = "Original"
_HELP = "Drag to turn, right-drag to pan, scroll to zoom. **WASD** move; **Q** and **E** go down and up."

Relit = tuple[Splats, str | None]  # with a note for the user


@dataclass(frozen=True)
class Exhibit:
    """What a viewer shows. The functions raise Chroma3dError for a photo that cannot be read."""

    name: str
    splats: Splats
    remarks: Remarks
    stage: Stage
    first: Camera
    cameras: Mapping[str, Camera]  # by their photos' names; may be empty
    picture_of: Callable[[str], np.ndarray]  # [h, w, 3] uint8, small, as the photo is stored
    look_of_view: Callable[[str], Relit]
    look_of_file: Callable[[Path], Relit]


def _set(control: Any, value: object) -> None:
    """As if the user had: the control's callbacks run at once, on this thread."""
    control.value = value


class Panel:
    def __init__(self, client: "viser.ClientHandle", exhibit: Exhibit) -> None:
        self._client, self._exhibit = client, exhibit
        self._splats, self._seen_from = exhibit.splats, exhibit.first
        self._busy = threading.RLock()  # viser runs each click on a thread of its own
        self._frustums: dict[str, viser.CameraFrustumHandle] = {}
        self._node = client.scene.add_gaussian_splats("/scene", **self._gaussians())

        gui = client.gui
        self._mode = gui.add_dropdown("Mode", (_ORBIT, _FLY))
        self._on(self._mode.on_update, self._set_pivot)
        if exhibit.cameras:
            self._shown = gui.add_checkbox("Show cameras", False)
            self._on(self._shown.on_update, self._show_cameras)
            self._photo = gui.add_dropdown("Photo", tuple(exhibit.cameras))
            self._on(self._photo.on_update, self._jump)
            self._picture = gui.add_image(np.zeros((1, 4, 3), np.uint8), format="jpeg")
            self._on(gui.add_button("Go to its view").on_click, self._jump)
            self._on(gui.add_button("Take its look").on_click, self._take_view_look)
        self._look = gui.add_text("Look", _ORIGINAL, disabled=True)
        self._upload = gui.add_upload_button("Take another photo's look", mime_type="image/*,.heic,.heif")
        self._on(self._upload.on_upload, self._take_uploaded_look)
        self._on(gui.add_button("Back to the original look").on_click, self._restore_look)
        self._on(gui.add_button("Save this look as a PLY").on_click, self._save)
        gui.add_markdown(_HELP)
        if exhibit.cameras:
            self._guarded(self._show_picture)

    def _on(self, register: Callable[[Any], Any], action: Callable[[], None]) -> None:
        register(lambda _: self._guarded(action))

    def _guarded(self, action: Callable[[], None]) -> None:
        with self._busy:
            try:
                action()
            except (Chroma3dError, OSError) as error:
                self._client.add_notification("That failed", str(error), color="red")

    def _gaussians(self) -> dict[str, Any]:
        return self._exhibit.stage.gaussians(self._splats, self._seen_from)

    def _set_pivot(self) -> None:
        """To fly is to orbit a point just before the eye."""
        camera = self._client.camera
        ahead = camera.look_at - camera.position
        camera.look_at = camera.position + ahead * _PIVOT_AHEAD[self._mode.value] / np.linalg.norm(ahead)

    def _jump(self) -> None:
        self._seen_from = self._exhibit.cameras[self._photo.value]
        shot, camera = self._exhibit.stage.shot(self._seen_from), self._client.camera
        with self._client.atomic():
            camera.up_direction, camera.position = shot.up, shot.position
            camera.look_at, camera.fov = shot.look_at, shot.fov
            if self._mode.value == _FLY:
                self._set_pivot()
        _set(self._shown, False)  # its neighbours would block the view
        if self._splats.sh_rest.shape[1]:
            self._node.set_gaussians(**self._gaussians())
        self._show_picture()

    def _show_picture(self) -> None:
        name = self._photo.value
        turns = self._exhibit.stage.shot(self._exhibit.cameras[name]).turns
        self._picture.image = np.ascontiguousarray(np.rot90(self._exhibit.picture_of(name), turns))

    def _show_cameras(self) -> None:
        if self._shown.value and not self._frustums:
            names = list(self._exhibit.cameras)
            for name in names[:: -(-len(names) // _MOST_FRUSTUMS)]:
                self._add_frustum(name)
        for name, frustum in self._frustums.items():  # the one that we look through would fill the screen
            frustum.visible = self._shown.value and name != self._photo.value

    def _add_frustum(self, name: str) -> None:
        shot = self._exhibit.stage.shot(self._exhibit.cameras[name])
        frustum = self._frustums[name] = self._client.scene.add_camera_frustum(
            f"/camera {len(self._frustums)}",
            shot.fov,
            shot.aspect,
            scale=DISTANCE / 25,
            thickness=1.5,
            thickness_units="screen",
            color=_FRUSTUM_COLOUR,
            image=np.ascontiguousarray(np.rot90(self._exhibit.picture_of(name), shot.turns)),
            format="jpeg",
            wxyz=shot.wxyz,
            position=shot.position,
            visible=False,
        )
        frustum.on_click(lambda _: _set(self._photo, name))

    def _take_view_look(self) -> None:
        self._relight(self._photo.value, lambda: self._exhibit.look_of_view(self._photo.value))

    def _take_uploaded_look(self) -> None:
        upload = self._upload.value
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "photo")  # its name is the browser's word, so it is kept off the disk
            path.write_bytes(upload.content)
            try:
                self._relight(upload.name, lambda: self._exhibit.look_of_file(path))
            except Chroma3dError as error:
                raise Chroma3dError(str(error).replace(str(path), upload.name)) from error

    def _restore_look(self) -> None:
        self._relight(_ORIGINAL, lambda: (self._exhibit.splats, None))

    def _relight(self, name: str, relit: Callable[[], Relit]) -> None:
        waiting = self._client.add_notification("Changing the look", name, loading=True)
        try:
            self._splats, note = relit()
            self._node.set_gaussians(**self._gaussians())
        finally:
            waiting.remove()
        _set(self._look, name)
        if note:
            self._client.add_notification(name, note, auto_close_seconds=10)

    def _save(self) -> None:
        """As a download, so that a page can never write to the server's disk."""
        look = "" if self._splats is self._exhibit.splats else f"-{PurePosixPath(self._look.value).stem}"
        with tempfile.TemporaryDirectory() as scratch:
            write_ply(path := Path(scratch, "look.ply"), self._splats, self._exhibit.remarks)
            content = path.read_bytes()
        self._client.send_file_download(f"{self._exhibit.name}{look}.ply", content, save_immediately=True)
