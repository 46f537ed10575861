"""Nodes that `Server` installs, to move tensors in and out of a graph without rounding them."""

from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import ComfyExtension, io


class ProbeLoad(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Image.Output(), io.Latent.Output()]
        return io.Schema("ProbeLoad", inputs=[io.String.Input("name")], outputs=outputs)

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        path = Path(folder_paths.get_input_directory(), Path(name).name)
        tensor = torch.load(path, weights_only=True)
        return io.NodeOutput(tensor, {"samples": tensor})


class ProbeSave(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.AnyType.Input("value"), io.String.Input("name")]
        return io.Schema("ProbeSave", inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, value: Any, name: str) -> io.NodeOutput:
        tensor = value["samples"] if isinstance(value, dict) else value
        torch.save(tensor.cpu(), Path(folder_paths.get_output_directory(), Path(name).name))
        return io.NodeOutput(ui={"tensor": [name]})


class Probes(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ProbeLoad, ProbeSave]


def comfy_entrypoint() -> Probes:
    return Probes()
