"""A scene as one HTML file, which holds viser's viewer and needs no server or network."""

from ...kernels.rasterize.inputs import Camera, Splats
from ..scene.layout import Layout
from .server import LOOPBACK, open_server
from .stage import Stage


def offline_page(splats: Splats, first: Camera, layout: Layout) -> bytes:
    stage = Stage(layout)
    gaussians = stage.gaussians(splats, first)
    with open_server(LOOPBACK, 0) as server:  # viser records only through a server
        stage.prepare(server, stage.shot(first))
        server.scene.add_gaussian_splats("/scene", **gaussians)
        recording = server.get_scene_serializer()
    return recording.as_html(dark_mode=True).encode()
