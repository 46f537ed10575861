"""A node that the sampling tests install in place of a text encoder."""

import torch
from comfy_api.latest import ComfyExtension, io


class SeededConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            "SeededConditioning", inputs=[io.Int.Input("width")], outputs=[io.Conditioning.Output()]
        )

    @classmethod
    def execute(cls, width: int) -> io.NodeOutput:
        tokens = torch.randn(1, 24, width, generator=torch.Generator().manual_seed(0))
        return io.NodeOutput([[tokens, {}]])


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [SeededConditioning]


def comfy_entrypoint() -> Extension:
    return Extension()
