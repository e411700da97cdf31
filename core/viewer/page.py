"""A scene as one HTML file, which holds viser's viewer and needs no server or network."""

from ...kernels.rasterize.inputs import Camera, Splats
from ..scene.layout import Layout
from ..scene.remarks import Triple
from .server import LOOPBACK, open_server
from .stage import Stage

# On a page from disk, Chromium starts no module worker from a blob, so the Gaussians would never be sorted.
# If it is refused at once, viser starts the worker from a data URL, which works.
_WITHOUT_BLOB_WORKERS = """<script>
window.Worker = class extends Worker {
  constructor(url, options) {
    if (String(url).startsWith("blob:")) throw new Error("use a data URL");
    super(url, options);
  }
};
</script>"""


def offline_page(splats: Splats, first: Camera, layout: Layout, background: Triple) -> bytes:
    stage = Stage(layout)
    gaussians = stage.gaussians(splats, first)
    with open_server(LOOPBACK, 0) as server:  # viser records only through a server
        stage.prepare(server, stage.shot(first), background)
        server.scene.add_gaussian_splats("/scene", **gaussians)
        recording = server.get_scene_serializer()
    return recording.as_html(dark_mode=True).replace("</head>", _WITHOUT_BLOB_WORKERS + "</head>", 1).encode()
