"""Nodes that `Server` installs, to move tensors in and out of a graph without rounding them."""

import time
from pathlib import Path
from typing import Any

import comfy.model_management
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


class ProbeWait(io.ComfyNode):
    """Holds a prompt until the input folder has a file of this name."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Latent.Input("samples"), io.String.Input("name")]
        return io.Schema("ProbeWait", inputs=inputs, outputs=[io.Latent.Output()])

    @classmethod
    def execute(cls, samples: Any, name: str) -> io.NodeOutput:
        while not Path(folder_paths.get_input_directory(), Path(name).name).exists():
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.02)
        return io.NodeOutput(samples)


class Probes(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ProbeLoad, ProbeSave, ProbeWait]


def comfy_entrypoint() -> Probes:
    return Probes()
