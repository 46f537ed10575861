"""The history and the log line, with no server."""

import logging
from dataclasses import replace

import pytest
from comfy_execution.utils import CurrentNodeContext

from comfy_halo.patches import records

RECORD = records.CallRecord(
    operation="decode",
    family="wan21",
    backend="mma",
    route="nvrtc",
    precision="full",
    shape=(1, 16, 3, 4, 5),
    plan="4 frames a step\n1 band",
    seconds=0.25,
    peak_bytes=2**29,
    budget_bytes=2**31,
    fallbacks=(),
    ran_stock=False,
    width=40,
    height=32,
    frames=9,
    clips=1,
)


@pytest.fixture(autouse=True)
def empty_history(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(records, "_history", {})


def test_a_call_logs_one_line(caplog: pytest.LogCaptureFixture) -> None:
    with caplog.at_level(logging.INFO, "halo"):
        records.publish(RECORD, None)
    assert caplog.messages == [
        "Halo: wan21 decode of 40x32, 9 frames in 0.25 s; mma (nvrtc); full; "
        "peak 0.50 GiB of 2.00; 4 frames a step 1 band"
    ]
    assert list(records.history()) == [""]


def test_running_stock_is_a_warning_with_its_reason(caplog: pytest.LogCaptureFixture) -> None:
    records.publish(replace(RECORD, ran_stock=True, fallbacks=("the reason",)), None)
    (line,) = caplog.records
    assert line.levelno == logging.WARNING
    assert "ComfyUI's own code" in line.message
    assert "the reason" in line.message


def test_the_history_keeps_only_the_newest_prompts() -> None:
    prompts = [f"prompt {index}" for index in range(records.MAX_PROMPTS + 3)]
    for prompt in prompts:
        with CurrentNodeContext(prompt, "7"):
            records.publish(RECORD, "2")
    assert list(records.history()) == prompts[3:]
    (entry,) = records.history(prompts[5])[prompts[5]]
    assert (entry["prompt_id"], entry["node"], entry["owner"]) == (prompts[5], "7", "2")


def test_a_prompt_keeps_only_its_newest_records() -> None:
    count = records.MAX_RECORDS_PER_PROMPT + 3
    with CurrentNodeContext("prompt", "7"):
        for index in range(count):
            records.publish(replace(RECORD, seconds=index), None)
    assert [entry["seconds"] for entry in records.history()["prompt"]] == list(range(3, count))
