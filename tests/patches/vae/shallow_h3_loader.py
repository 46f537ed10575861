"""A node that a test server installs. ComfyUI 0.33's own loader builds all of H3's 36 layers."""

import sys
from pathlib import Path

import comfy.utils
import folder_paths
from comfy_aimdo import model_vbar
from comfy_api.latest import ComfyExtension, io

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "support"))
from halo_support import transformers

_fault = model_vbar.vbar_fault


def _fault_the_small(allocation):
    """Dynamic VRAM answers None where it has no room for a layer."""
    return _fault(allocation) if allocation[2] < 8 << 20 else None


class ShallowH3Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input("name"), io.Boolean.Input("lora"), io.Boolean.Input("crowded")]
        return io.Schema("ShallowH3Loader", inputs=inputs, outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls, name: str, lora: bool, crowded: bool) -> io.NodeOutput:
        model_vbar.vbar_fault = _fault_the_small if crowded else _fault
        state = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("vae", name))
        vae = transformers.load_h3(state)
        if lora:
            transformers.add_lora(vae)
        return io.NodeOutput(vae)


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ShallowH3Loader]


def comfy_entrypoint() -> Extension:
    return Extension()
