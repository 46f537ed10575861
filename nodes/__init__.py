"""The nodes: each is a schema and one call into `patches`."""

from comfy_api.latest import ComfyExtension, io

from ..kernels_native import settings
from ..kernels_native.log import warn_once
from ..patches import automatic, records
from . import _warm_up
from ._automatic import HaloAutoModel, HaloAutoVAE
from ._routes import add_routes
from .compare_vae import HaloCompareVAE
from .decode_to_video import HaloDecodeToVideo
from .encode_from_video import HaloEncodeFromVideo
from .patch_model import HaloPatchModel
from .patch_vae import HaloPatchVAE


class HaloExtension(ComfyExtension):
    async def on_load(self) -> None:
        for problem in settings.problems():
            warn_once(problem)
        if (server := records.running_server()) is not None:
            import nodes  # ComfyUI's, which a script has no use for

            add_routes(server)
            automatic.install(server, nodes.NODE_CLASS_MAPPINGS)
            _warm_up.install(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        shown = HaloPatchVAE, HaloPatchModel, HaloEncodeFromVideo, HaloDecodeToVideo, HaloCompareVAE
        return [*shown, HaloAutoVAE, HaloAutoModel]
