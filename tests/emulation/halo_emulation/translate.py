"""Rewrites the two things in preprocessed device code that g++ cannot take.

Inline PTX becomes calls of the functions in csrc/ptx.h, one for each instruction, so the product's
wrappers are tested with their own operand order. Shared arrays become memory that the runtime
poisons and bounds. Lines keep their numbers.
"""

import re
from pathlib import Path

_EMULATED = set(
    re.findall(r"void (\w+)\(", (Path(__file__).parent / "csrc" / "ptx.h").read_text("utf-8"))
)
_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(rf'\basm\s*(?:volatile\s*)?\(((?:{_STRING}|[^";])*)\)\s*;')
_CONSTRAINT = re.compile(r'"([=+]?)&?(\w)"')
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\d+\)\s*)?([^;]+?)(\w+)\[\];")
_STATIC_SHARED = re.compile(r"__shared__\s+([^;\[]+?(\w+)\s*(?:\[[^;]*)?;)")
#: Modifiers that change no value when lanes take turns and there are no caches.
_HINTS = re.compile(r"\.(?:sync|aligned|volatile|nc|ca|cg|L2::\w+)(?=\.|$)")
_REGISTERS = {"h": "u16", "r": "u32", "n": "u32", "l": "u64", "f": "float", "d": "double"}
_DECLARED = {".b16": "u16", ".b32": "u32", ".b64": "u64", ".f32": "float", ".pred": "bool"}


def translate(source: str) -> str:
    source = _ASM.sub(lambda found: _block(found[1]) + "\n" * found[0].count("\n"), source)
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emu::dynamic_shared();", source)
    return _STATIC_SHARED.sub(r"static \1 emu::declare_shared(&\2, sizeof \2);", source)


def _block(arguments: str) -> str:
    template = re.match(rf"(?:\s*{_STRING})+", arguments)
    assert template, f"an asm statement does not start with its text: {arguments}"
    text = "".join(piece[1:-1] for piece in re.findall(_STRING, template[0]))
    text = re.sub(r"\\[nt]", " ", text)
    operands = " ".join(arguments[template.end() :].replace('"memory"', "").split())
    _, *parts = _CONSTRAINT.split(operands)
    lines = ["using namespace emu::ptx; using emu::u16, emu::u32, emu::u64;"]
    for number, start in enumerate(range(0, len(parts), 3)):
        written, constraint, rest = parts[start : start + 3]
        kind, value = _REGISTERS[constraint], rest.strip(" ,:")
        if written:
            lines.append(f"{kind}& _{number} = as<{kind}>({value});")
        else:
            lines.append(f"const {kind}& _{number} = {'(u64)' * (kind == 'u64')}{value};")
    statements = (statement.strip(" {}") for statement in text.split(";"))
    return "{ " + " ".join([*lines, *map(_statement, filter(None, statements))]) + " }"


def _statement(statement: str) -> str:
    opcode, _, operands = statement.partition(" ")
    if opcode.startswith("@"):
        return f"if ({opcode[1:]}) {_statement(operands.strip())}"
    if opcode == ".reg":
        kind, names = operands.split(maxsplit=1)
        return f"{_DECLARED[kind]} {names};"
    name = _HINTS.sub("", opcode).replace(".", "_")
    if name not in _EMULATED:
        return f'emu::fault("%s is not emulated; add it to ptx.h", "{opcode}");'
    operands = re.sub(r"[{}\[\]]", "", operands).replace("%%tid", "threadIdx")
    operands = re.sub(r"\b0f([0-9A-Fa-f]{8})\b", r"__uint_as_float(0x\1u)", operands)
    return f"{name}({operands.replace('%', '_')});"
