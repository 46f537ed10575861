"""The hidden nodes that automatic mode inserts. No workflow holds one."""

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..patches import automatic


def _schema(kind: str) -> io.Schema:
    # No hidden id, so that ComfyUI's cache serves a graph whose nodes have been renumbered.
    return io.Schema(
        node_id=automatic.NODE_IDS[kind],
        category="Halo",
        description="Automatic mode inserts this node by itself. Do not add it to a workflow.",
        inputs=[io.Custom(kind).Input(kind.lower())],
        outputs=[io.Custom(kind).Output(is_output_list=True)],
        is_dev_only=True,
    )


def _each(patch: Callable[[Any], Any], inputs: dict[str, Any]) -> io.NodeOutput:
    """ComfyUI calls a node once for each item of a list, and with nothing for an empty one."""
    return io.NodeOutput([patch(value) for value in inputs.values()])


class HaloAutoVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("VAE")

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _each(automatic.patched_vae, inputs)


class HaloAutoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("MODEL")

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _each(automatic.patched_model, inputs)
