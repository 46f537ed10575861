"""The tables of the sampling suite."""

from collections.abc import Iterator
from typing import Any

from tables import FORMATS, Row, card, gain, table


def is_roomy(row: dict[str, Any]) -> bool:
    return not row["free_gib"] and not row["lora_rank"]


def _is_on_a_small_card(row: dict[str, Any]) -> bool:
    return "fast" in row


def _model(row: dict[str, Any]) -> Row:
    return {"Model": row["case"], "Weights": FORMATS.get(row["format"], row["format"])}


def _over_cudnn(row: dict[str, Any]) -> Row:
    ratio = row["stock_cudnn"]["seconds"] / row["exact"]["seconds"]
    return {"Over stock": (gain(row, "exact"), 2), "Over stock with cuDNN": (ratio, 2)}


@table("sampling", shows=is_roomy)
def _sampling(results: Any) -> Iterator[Row]:
    for row in results:
        stock, exact = row["stock"], row["exact"]
        memory = exact["peak_gib"] / stock["peak_gib"]
        cells = _model(row) | {"Stock, s": (stock["seconds"], 3)} | _over_cudnn(row)
        yield cells | {"Memory over stock's": (memory, 2)} | card(row)


@table("sampling_on_a_small_card", "sampling", _is_on_a_small_card)
def _sampling_on_a_small_card(results: Any) -> Iterator[Row]:
    for row in results:
        stock, exact = row["stock"], row["exact"]
        figures: Row = {
            "LoRA's rank": (row["lora_rank"] or None, 0),
            "Stock, s": (stock["seconds"], 3),
            "Halo": (gain(row, "exact"), 2),
            "Fast mode": (gain(row, "fast"), 2),
            "First sampling: stock, s": (stock.get("first_sampling_seconds"), 1),
            "Halo, s": (exact.get("first_sampling_seconds"), 1),
            "A later one, s": (exact.get("later_sampling_seconds"), 1),
        }
        yield _model(row) | figures | card(row)


@table("streaming", "sampling", lambda row: not is_roomy(row) and not _is_on_a_small_card(row))
def _streaming(results: Any) -> Iterator[Row]:
    for row in results:
        exact, free, ram = row["exact"], row["free_gib"], row["ram_gib"]
        conditions = (
            f"{free:g} GiB free" if free else "with room",
            ram and f"{ram:g} GiB of RAM",
            row["lora_rank"] and f"rank {row['lora_rank']}",
            not row["dynamic_vram"] and "dynamic VRAM off",
        )
        yield {
            "Model": row["case"].partition(",")[0],
            "Conditions": ", ".join(filter(None, conditions)),
            "Halo, s": (exact["seconds"], 3),
            "Stock, s": (row.get("stock", {}).get("seconds"), 3),
            "Without the LoRA, s": (exact.get("no_lora_seconds"), 3),
            "Streamed, GiB": (exact.get("streamed_gib") or None, 1),
        } | card(row)
