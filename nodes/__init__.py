"""The nodes: each is a schema and one call into `patches`."""

from comfy_api.latest import ComfyExtension, io

from ._routes import add_routes
from .compare_vae import HaloCompareVAE
from .decode_to_video import HaloDecodeToVideo
from .encode_from_video import HaloEncodeFromVideo
from .patch_model import HaloPatchModel
from .patch_vae import HaloPatchVAE


class HaloExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [HaloPatchVAE, HaloPatchModel, HaloEncodeFromVideo, HaloDecodeToVideo, HaloCompareVAE]
