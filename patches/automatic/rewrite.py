"""Puts a hidden patch node into each link that brings a VAE or a model to a node that uses it.

That is after LoRAs and other packs' patches, which see stock objects, and after an explicit Halo
node, whose output is passed on as it is. What happens to a link depends only on its two ends, so a
change elsewhere in the graph leaves ComfyUI's cache as useful as it was.
"""

from __future__ import annotations

import contextlib
import copy
import graphlib
from collections.abc import ItemsView, Mapping
from functools import cache
from itertools import count
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.validation import validate_node_input

from ..records import AUTOMATIC

#: By the type that each patches. Their one input has that name in lower case, like a LoRA
#: loader's, so that a node which follows links to find the loader passes through them.
NODE_IDS = {"VAE": "HaloAutoVAE", "MODEL": "HaloAutoModel"}
_LOADED_TYPES = {"MODEL", "CLIP", "VAE"}
_TRAINED_TYPE = "LORA_MODEL"

_Node = dict[str, Any]


class Rewritten(dict[str, _Node]):
    """A prompt that runs with Halo's nodes, and is saved without them.

    ComfyUI has one object for both. Its executor looks nodes up by id, while JSON and deep copies,
    which make outputs' metadata, the queue's listing and the history, go by ``items``.
    """

    def items(self) -> ItemsView[str, _Node]:  # type: ignore[override]
        ours = {key: _source(self[key]) for key in self if _is_ours(key, self[key])}

        def restored(node: _Node) -> _Node:
            inputs = node.get("inputs", {})
            moved = {n: ours[v[0]] for n, v in inputs.items() if is_link(v) and v[0] in ours}
            return node | {"inputs": inputs | moved} if moved else node

        return {key: restored(self[key]) for key in self if key not in ours}.items()


def _is_ours(key: str, node: _Node) -> bool:
    return key.startswith(AUTOMATIC) and node.get("class_type") in NODE_IDS.values()


def _source(node: _Node) -> list[Any]:
    (link,) = node["inputs"].values()
    return link


def rewrite(prompt: dict[str, _Node], classes: Mapping[str, Any]) -> Rewritten:
    """Leaves ``prompt`` as it was, and any link that ComfyUI will refuse, too."""
    # One that was saved by a node which copies the prompt in some other way has our nodes in it.
    prompt = dict(Rewritten(prompt).items())
    result = Rewritten(copy.deepcopy(prompt))
    fresh_ids = (each for each in map(f"{AUTOMATIC}-{{}}".format, count()) if each not in prompt)
    inserted: dict[tuple[str, str, int], str] = {}

    @cache  # a loader's INPUT_TYPES lists a folder
    def declared(class_type: str) -> dict[str, Any]:
        groups = classes[class_type].INPUT_TYPES()
        inputs = {**groups.get("required", {}), **groups.get("optional", {})}
        return {name: description[0] for name, description in inputs.items()}

    def given(link: list[Any]) -> object:
        source = classes.get(prompt.get(link[0], {}).get("class_type", ""))
        return dict(enumerate(getattr(source, "RETURN_TYPES", ()))).get(link[1])

    for key in _before_any_cycle(prompt):
        node = prompt[key]
        if node.get("class_type") not in classes or node["class_type"] in NODE_IDS.values():
            continue
        for name, link in node.get("inputs", {}).items():
            if not is_link(link) or not isinstance(found := given(link), str):
                continue
            # An input that is added as the user connects it is not declared.
            wanted = declared(node["class_type"]).get(name, found)
            # str() sheds the classes by which packs make "*" equal to everything.
            kind = str(found if found in str(wanted).split(",") else wanted)
            if (
                kind not in NODE_IDS
                or not validate_node_input(found, kind)
                or _wants_stock(classes[node["class_type"]], kind)
            ):
                continue
            if (output := (kind, link[0], link[1])) not in inserted:
                inserted[output] = next(fresh_ids)
                result[inserted[output]] = {
                    "class_type": NODE_IDS[kind],
                    "inputs": {kind.lower(): list(link)},
                }
            result[key]["inputs"][name] = [inserted[output], 0]
    return result


def _before_any_cycle(prompt: dict[str, _Node]) -> list[str]:
    """ComfyUI's error names every node on a cycle, and must not name ours."""
    sources = {
        key: [link[0] for link in node.get("inputs", {}).values() if is_link(link)]
        for key, node in prompt.items()
    }
    sorter, reached = graphlib.TopologicalSorter(sources), set[str]()
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        reached.update(ready)
        sorter.done(*ready)
    return [key for key in prompt if key in reached]


def _wants_stock(node_class: Any, kind: str) -> bool:
    """True of one that only passes it on, and of a trainer, which wraps the layers' forwards."""
    outputs = set(map(str, node_class.RETURN_TYPES))
    return (kind in outputs and outputs <= _LOADED_TYPES) or _TRAINED_TYPE in outputs
