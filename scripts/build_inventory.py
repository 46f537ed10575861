"""Lists the translation units in each Python module of a build. Changes nothing.

    python scripts/build_inventory.py [--build DIR] [--json]

It reads CMake's File API, so any generator will do. Compile times are in Ninja builds only.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

_BUILDS = Path(__file__).resolve().parents[1] / "build"
_REPLY = Path(".cmake/api/v1/reply")
_MODULE = "_C"
_LIBRARY_PREFIX = "halo_"

_Json = dict[str, Any]


class _NoBuild(Exception):
    pass


def _newest_build() -> Path:
    caches = list(_BUILDS.glob("*/CMakeCache.txt"))
    return max(caches, key=lambda cache: cache.stat().st_mtime).parent if caches else _BUILDS


def _read_reply(build: Path) -> tuple[str, dict[str, _Json], dict[str, str]]:
    """The generator's name, the targets by id, and the CMake cache."""
    advice = "Run scripts/build_module.py, or name a configured folder with --build."
    if not build.is_dir():
        raise _NoBuild(f"There is no build directory at {build}. {advice}")

    def read(name: str) -> _Json:
        return json.loads((build / _REPLY / name).read_text(encoding="utf-8"))

    indexes = sorted((build / _REPLY).glob("index-*.json"))
    index = read(indexes[-1].name) if indexes else {"objects": []}
    files = {entry["kind"]: entry["jsonFile"] for entry in index["objects"]}
    if not {"codemodel", "cache"} <= files.keys():
        raise _NoBuild(f"{build} is not a configured build directory. {advice}")
    listed = read(files["codemodel"])["configurations"][0]["targets"]
    targets = {entry["id"]: read(entry["jsonFile"]) for entry in listed}
    cache = {entry["name"]: entry["value"] for entry in read(files["cache"])["entries"]}
    return index["cmake"]["generator"]["name"], targets, cache


def _compile_seconds(build: Path) -> dict[tuple[str, str], float]:
    """The latest compile time of each (target, source file name)."""
    log = build / ".ninja_log"
    seconds = {}
    for line in log.read_text(errors="replace").splitlines() if log.exists() else []:
        if match := re.match(r"(\d+)\t(\d+)\t.*/([^/]+)\.dir/(?:.*/)?(.+)\.o(?:bj)?\t", line):
            start, end, target, source = match.groups()
            seconds[target, source] = (int(end) - int(start)) / 1000
    return seconds


def _units(target: _Json, seconds: dict[tuple[str, str], float]) -> list[_Json]:
    units = []
    for source in target["sources"]:
        if "compileGroupIndex" in source:
            group = target["compileGroups"][source["compileGroupIndex"]]
            flags = " ".join(part["fragment"] for part in group.get("compileCommandFragments", []))
            name = Path(source["path"]).name
            units.append(
                {
                    "source": name,
                    "architectures": re.findall(r",code=(\w+)", flags),
                    "seconds": seconds.get((target["name"], name)),
                }
            )
    return units


def _group(target: _Json, seconds: dict[tuple[str, str], float]) -> _Json:
    units = _units(target, seconds)
    times = [unit["seconds"] for unit in units if unit["seconds"] is not None]
    return {
        "target": target["name"],
        "architectures": list(dict.fromkeys(a for unit in units for a in unit["architectures"])),
        "seconds": round(sum(times), 3) if times else None,
        "units": units,
    }


def _module(
    target: _Json, targets: dict[str, _Json], seconds: dict[tuple[str, str], float]
) -> _Json:
    linked = [targets[entry["id"]] for entry in target.get("dependencies", [])]
    direct = _group(target, seconds)
    families = {
        library["name"].removeprefix(_LIBRARY_PREFIX): _group(library, seconds)
        for library in linked
        if library["type"] == "OBJECT_LIBRARY"
    }
    return {
        "name": target["name"],
        "direct": direct,
        "families": dict(sorted(families.items())),
        "total_units": sum(len(group["units"]) for group in (direct, *families.values())),
        "static_libraries": [_group(t, seconds) for t in linked if t["type"] == "STATIC_LIBRARY"],
    }


def _not_configured(targets: dict[str, _Json], cache: dict[str, str]) -> dict[str, str]:
    present = {target["name"] for target in targets.values()}
    no_module = cache.get("HALO_SKIP_REASON") or "the project does not define it"
    missing = {} if _MODULE in present else {_MODULE: no_module}
    for group in filter(None, cache.get("HALO_FAMILIES", "").split(";")):
        if _LIBRARY_PREFIX + group in present:
            continue
        option = f"HALO_WITH_{group.upper()}"
        if cache.get(option, "ON").upper() in ("", "0", "OFF", "NO", "N", "FALSE"):
            reason = f"{option} is OFF"
        else:
            reason = missing.get(_MODULE, "it runs on none of the chosen architectures")
        missing[_LIBRARY_PREFIX + group] = reason
    return missing


def _inventory(build: Path) -> _Json:
    generator, targets, cache = _read_reply(build)
    seconds = _compile_seconds(build)
    modules = [target for target in targets.values() if target["type"] == "MODULE_LIBRARY"]
    return {
        "build": str(build),
        "generator": generator,
        "modules": [_module(module, targets, seconds) for module in modules],
        "not_configured": _not_configured(targets, cache),
    }


def _row(label: str, item: _Json) -> str:
    time = "-" if item["seconds"] is None else f"{item['seconds']:.1f} s"
    return f"{label:<58}{time:>9}  {' '.join(item['architectures'])}".rstrip()


def _print(inventory: _Json) -> None:
    print(f"{inventory['build']} ({inventory['generator']})")
    for module in inventory["modules"]:
        print(f"\n{module['name']}: {module['total_units']} translation unit(s) in total")
        groups = {"compiled directly": module["direct"]}
        groups |= {f"{name}, from {g['target']}": g for name, g in module["families"].items()}
        for title, group in groups.items():
            print(_row(f"  {title}: {len(group['units'])}", group))
            for unit in group["units"]:
                print(_row(f"    {unit['source']}", unit))
        for library in module["static_libraries"]:
            print(_row(f"  not counted, {library['target']}: {len(library['units'])}", library))
    print()
    for name, reason in inventory["not_configured"].items():
        print(f"{name} is not configured: {reason}")
    if "Ninja" not in inventory["generator"]:
        print("Only Ninja records compile times.")


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, metavar="DIR", help="default: the newest in build/")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args()
    try:
        inventory = _inventory(arguments.build or _newest_build())
    except _NoBuild as error:
        print(error, file=sys.stderr)
        return 2
    if arguments.json:
        print(json.dumps(inventory, indent=2))
    else:
        _print(inventory)
    return 0


if __name__ == "__main__":
    sys.exit(_main())
