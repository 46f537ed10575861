"""The panels and the templates in headless Chromium, against ComfyUI's real frontend.

Screenshots are left in pytest's temporary folder.
"""

import base64
import json
import re
import shutil
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import pytest
from halo_support import ROOT, seeded_latent, synthetic_clip
from halo_support.server import PACK_FOLDER, Graph, Server, node
from halo_support.video import large_workflow

from comfy_halo.patches.video.mp4 import indexed_copy
from comfy_halo.patches.video.writer import VideoSettings, VideoWriter

pytest.importorskip("comfyui_frontend_package")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

pytestmark = pytest.mark.slow

RECORD = {
    "owner": "2",
    "operation": "decode",
    "family": "wan21",
    "backend": "mma",
    "route": "nvrtc",
    "precision": "full",
    "shape": [1, 16, 21, 90, 160],
    "plan": "a plan",
    "seconds": 1.0,
    "peak_bytes": 2**30,
    "budget_bytes": 2**32,
    "fallbacks": [],
    "ran_stock": False,
}


@pytest.fixture(scope="module")
def page(cpu_server: Server) -> Iterator[Any]:
    cpu_server.fetch("/settings", {"Comfy.TutorialCompleted": True})
    with playwright.sync_playwright() as driver:
        installed = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        executable = next(filter(None, installed), driver.chromium.executable_path)
        if not Path(executable).exists():
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        browser = driver.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(cpu_server.url), lambda route: route.abort())
        page.goto(cpu_server.url)
        page.wait_for_function("!!window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page
        browser.close()


def open_graph(page: Any, graph: Graph) -> None:
    page.evaluate(
        """async (graph) => {
            await app.loadApiJson(graph, "test");
            const places = {1: [60, 120], 2: [60, 240], 3: [60, 700], 4: [480, 120], 5: [480, 300]};
            for (const node of app.graph.nodes) node.pos = places[node.id];
            Object.assign(app.canvas.ds, {scale: 1, offset: [60, 20]});
            app.canvas.setDirty(true, true);
        }""",
        graph,
    )


def run(page: Any) -> list[str]:
    """Press Run and wait; return the ids of the nodes that were cached."""
    return page.evaluate(
        """() => new Promise((resolve, reject) => {
            let cached;
            const once = (name, act) => app.api.addEventListener(name, act, {once: true});
            once("execution_cached", ({detail}) => cached = detail.nodes);
            once("execution_success", () => resolve(cached));
            once("execution_error", ({detail}) => reject(detail.exception_message));
            setTimeout(reject, 120000, "the prompt did not finish");
            app.queuePrompt(0, 1);
        })"""
    )


def graph_for(server: Server, last: str, vae_name: str = "wan21.safetensors") -> Graph:
    graph = {
        "1": node("VAELoader", vae_name=vae_name),
        "2": node("HaloPatchVAE", vae=["1", 0], vram_budget_gb=1),
        "3": server.load(seeded_latent(2, 8, 12)),
        "4": node(last, samples=["3", 1], vae=["2", 0]),
    }
    if last == "VAEDecode":
        graph["5"] = server.save("4")
    return graph


def send(page: Any, record: dict[str, Any]) -> None:
    page.evaluate("record => app.api.dispatchCustomEvent('halo.record', record)", record)


def assert_nothing_is_cut_off(page: Any) -> None:
    page.wait_for_function(
        """[...document.querySelectorAll(".halo-panel")].every(
            panel => panel.clientHeight > 0 && panel.scrollHeight <= panel.clientHeight + 1)"""
    )


def test_the_panel_shows_the_last_call_even_when_cached(page: Any, cpu_server: Server) -> None:
    open_graph(page, graph_for(cpu_server, "VAEDecode"))
    panel = page.locator(".halo-panel")
    run(page)
    expect(panel).to_contain_text("decode 1x16x2x8x12 in")

    name = cpu_server.load(seeded_latent(1, 4, 6))["inputs"]["name"]
    page.evaluate("name => app.graph.getNodeById(3).widgets[0].value = name", name)
    assert "2" in run(page)
    expect(panel).to_contain_text("decode 1x16x1x4x6 in")
    expect(panel.locator(".halo-warning")).to_have_text([re.compile("NVIDIA GPU")])
    assert_nothing_is_cut_off(page)


def test_the_bar_shows_memory_against_budget(page: Any, cpu_server: Server) -> None:
    open_graph(page, graph_for(cpu_server, "VAEDecode"))
    send(page, RECORD)
    expect(page.locator(".halo-panel")).to_contain_text("1.00 GiB of 4.00 GiB")
    expect(page.locator(".halo-fill")).to_be_visible()
    fill, bar = (page.locator(f".halo-{part}").bounding_box()["width"] for part in ("fill", "bar"))
    assert fill / bar == pytest.approx(0.25, abs=0.01)


def test_stock_code_is_a_warning_and_names_are_text(page: Any, cpu_server: Server) -> None:
    open_graph(page, graph_for(cpu_server, "VAEDecode"))
    markup = {"family": "<b>family</b>", "plan": "<b>plan</b>", "fallbacks": ["<b>why</b>"]}
    panel = page.locator(".halo-panel")
    for ran_stock in (False, True):
        send(page, RECORD | markup | {"ran_stock": ran_stock})
        expect(panel).to_contain_text("<b>family</b>")
        expect(panel.locator("b")).to_have_count(0)
    expected = ["ComfyUI's own code ran instead of Halo.", "<b>why</b>"]
    expect(panel.locator(".halo-warning")).to_have_text(expected)


def test_passing_through_is_a_warning(page: Any, cpu_server: Server) -> None:
    graph = graph_for(cpu_server, "VAEDecode", "pixel_space")
    graph["3"] = cpu_server.load(seeded_latent(1, 8, 8, channels=3)[:, :, 0])
    open_graph(page, graph)
    run(page)
    expect(page.locator(".halo-warning").first).to_contain_text("Pixelspace")


def test_the_comparison_is_readable_in_both_themes(
    page: Any, cpu_server: Server, tmp_path: Path
) -> None:
    open_graph(page, graph_for(cpu_server, "HaloCompareVAE"))
    run(page)
    expect(page.locator(".halo-table")).to_contain_text(re.compile(r"Halo full .* dB"))
    assert_nothing_is_cut_off(page)

    for theme, sign in (("light", 1), ("dark", -1)):
        page.evaluate("id => app.extensionManager.setting.set('Comfy.ColorPalette', id)", theme)
        page.wait_for_function(
            """sign => {
                const style = getComputedStyle(document.querySelector(".halo-panel"));
                const green = colour => colour.match(/\\d+/g)[1];
                return sign * (green(style.backgroundColor) - green(style.color)) > 120;
            }""",
            arg=sign,
        )
        page.screenshot(path=tmp_path / f"{theme}.png")


def test_the_video_plays_on_its_node_and_holds_the_workflow(page: Any, cpu_server: Server) -> None:
    graph = graph_for(cpu_server, "HaloDecodeToVideo")
    graph["4"]["inputs"]["codec"] = "vp9"  # some builds of Chromium have no H.264
    open_graph(page, graph)
    run(page)
    page.wait_for_function("document.querySelector('video')?.readyState >= 2")
    video = page.locator("video").evaluate("v => [v.videoWidth, v.videoHeight, v.duration]")
    assert video == pytest.approx([96, 64, 5 / 16], abs=0.01)

    types = page.evaluate(
        """async () => {
            const blob = await (await fetch(document.querySelector("video").currentSrc)).blob();
            app.graph.clear();
            await app.handleFile(new File([blob], "dropped.mp4", {type: "video/mp4"}));
            return app.graph.nodes.map(node => node.type);
        }"""
    )
    assert sorted(types) == sorted(entry["class_type"] for entry in graph.values())


def test_the_editor_reads_a_large_workflow_from_finished_and_partial_files(
    page: Any, tmp_path: Path
) -> None:
    workflow = large_workflow(2**21)
    writer = VideoWriter(tmp_path / "a.mp4", VideoSettings(16, "h264", 70, {"workflow": workflow}))
    writer.write(synthetic_clip(3, 32, 32))
    writer.stop()
    with indexed_copy(writer.path, writer.contents) as finished:
        for path in (writer.path, finished):
            read = page.evaluate(
                """async (base64) => {
                    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
                    const file = new File([bytes], "a.mp4", {type: "video/mp4"});
                    const {workflow} = await comfyAPI.isobmff.getFromIsobmffFile(file);
                    return JSON.stringify(workflow);
                }""",
                base64.b64encode(path.read_bytes()).decode(),
            )
            whole = json.loads(read) == workflow  # pytest would take minutes to show a difference
            assert whole


def test_the_prefix_expands_as_in_save_video(page: Any, cpu_server: Server) -> None:
    prefix = "%date:yyyy%/%VAELoader.vae_name%_%Mine.vram_budget_gb%_%No.such%_%width%"
    graph = graph_for(cpu_server, "HaloDecodeToVideo")
    graph["4"]["inputs"]["filename_prefix"] = prefix
    graph["5"] = node("SaveVideo", filename_prefix=prefix)
    open_graph(page, graph)
    prompt = page.evaluate(
        """() => {
            app.graph.getNodeById(2).properties["Node name for S&R"] = "Mine";
            return app.graphToPrompt();
        }"""
    )
    ours, stock = (prompt["output"][key]["inputs"]["filename_prefix"] for key in "45")
    assert ours == stock == f"{date.today().year}/wan21.safetensors_1_%No.such%_%width%"
    assert json.dumps(prompt["workflow"]).count(prefix) >= 2


def test_the_video_node_shows_its_warnings_until_they_are_mended(
    page: Any, cpu_server: Server, tmp_path: Path
) -> None:
    graph = graph_for(cpu_server, "HaloDecodeToVideo")
    graph["4"]["inputs"] |= {"filename_prefix": "a&amp;b?", "codec": "vp9"}
    open_graph(page, graph)
    saved = "app.graph.getNodeById(4).serialize().widgets_values"
    before = page.evaluate(saved)
    warning = page.locator(".halo-warning", has_text="filename_prefix")
    run(page)
    expect(warning).to_contain_text("changed to 'a&amp;b_'")
    page.wait_for_function("document.querySelector('video')?.readyState >= 2")
    assert_nothing_is_cut_off(page)
    page.wait_for_function(
        """() => {
            const {pos, size} = app.graph.getNodeById(4);
            const [, bottom] = app.canvasPosToClientPos([pos[0], pos[1] + size[1]]);
            return document.querySelector("video").getBoundingClientRect().bottom <= bottom;
        }""",
        timeout=20_000,
    )
    page.screenshot(path=tmp_path / "warning.png")
    assert page.evaluate(saved) == before

    page.evaluate("app.graph.getNodeById(4).widgets[1].value = 'mended'")
    run(page)
    expect(warning).to_have_count(0)


@pytest.mark.parametrize(
    "name", sorted(path.name for path in ROOT.glob("example_workflows/*.json"))
)
def test_a_template_opens_as_its_api_twin(page: Any, cpu_server: Server, name: str) -> None:
    prompt = page.evaluate(
        """async workflow => {
            await app.loadGraphData(workflow);
            return (await app.graphToPrompt()).output;
        }""",
        cpu_server.get(f"/api/workflow_templates/{PACK_FOLDER}/{name}"),
    )
    twin = json.loads((ROOT / "api_examples" / name).read_text())
    assert {
        key: node(value["class_type"], **value["inputs"]) for key, value in prompt.items()
    } == twin


# Last, because the editor does not load another workflow cleanly from inside a subgraph.
def test_a_panel_inside_a_subgraph_gets_its_record(page: Any, cpu_server: Server) -> None:
    open_graph(page, graph_for(cpu_server, "VAEDecode"))
    page.evaluate(
        """() => {
            const patch = app.graph.getNodeById(2);
            const {subgraph, node} = app.graph.convertToSubgraph(new Set([patch]));
            app.canvas.openSubgraph(subgraph, node);
        }"""
    )
    run(page)
    expect(page.locator(".halo-title")).to_contain_text("decode 1x16x2x8x12 in")
