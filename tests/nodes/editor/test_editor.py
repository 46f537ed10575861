"""Halo in the rest of the editor: wording, indicator, search, help, inputs and templates."""

import base64
import json
import re
import uuid
from contextlib import contextmanager
from datetime import date

import pytest
from halo_support import ROOT, seeded_latent, synthetic_clip
from halo_support.server import node
from halo_support.video import large_workflow

from comfy_halo.patches.video.mp4 import indexed_copy
from comfy_halo.patches.video.writer import VideoSettings, VideoWriter

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

SETUPS = [("installed", "classic")]
TEMPLATES = sorted(path.stem for path in ROOT.glob("example_workflows/*.json"))


@contextmanager
def calls_changed(editor, *changes, **fields):
    """The editor is told of the last run's call once for each change, as a GPU might leave it."""
    (run,) = editor.server.get("/halo/prompts?limit=1")
    run |= {"calls": [run["calls"][0] | change for change in changes]} | fields
    editor.page.route("**/halo/prompts*", lambda route: route.fulfill(json=[run]))
    editor.page.evaluate("app.api.dispatchCustomEvent('halo.record', {})")
    try:
        yield
    finally:
        editor.page.unroute("**/halo/prompts*")


def test_a_panel_gives_the_picture_the_memory_and_each_notice_once(editor):
    editor.open(editor.decode_graph())
    editor.run()
    expect(editor.panel).not_to_contain_text("Running")
    large = {"width": 1280, "height": 720, "frames": 81, "seconds": 1, "fallbacks": []}
    with calls_changed(editor, large | {"peak_bytes": 2**30, "budget_bytes": 2**32}):
        expect(editor.panel).to_contain_text("Decoded 1280x720, 81 frames in 1.00 s")
        expect(editor.panel).to_contain_text("1.00 GiB of 4.00 GiB")
        expect(editor.warnings).to_have_count(0)
        fill, bar = (editor.panel.locator(f".halo-{x}").bounding_box() for x in ("fill", "bar"))
        assert fill["width"] / bar["width"] == pytest.approx(0.25, abs=0.01)

    stock = large | {"ran_stock": True, "family": "<b>family</b>", "fallbacks": ["<b>why</b>"]}
    with calls_changed(editor, stock, stock, stock | {"operation": "encode"}):
        titles = [
            f"{verb} 1280x720, 81 frames in 1.00 s, without Halo" for verb in ("Decoded", "Encoded")
        ]
        expect(editor.panel.locator(".halo-title")).to_have_text(titles)
        expect(editor.warnings).to_have_text(["<b>why</b>"])
        expect(editor.panel).to_contain_text("the last of 2 calls")
        expect(editor.page.locator(".halo-panel b")).to_have_count(0)

    lines = ["40 blocks: fused", "Attention: exact, because int8 needs heads of 128"]
    model = {"summary": "\n".join(lines), "active": True, "has_run": True, "notices": lines[1:]}
    with calls_changed(editor, models=[model]):
        expect(editor.popover).to_contain_text("".join(lines))
        expect(editor.popover.locator(".halo-warning")).to_have_text(lines[1:])


def test_the_top_bar_shows_where_the_time_went(editor):
    graph = editor.decode_graph()
    graph["4"]["_meta"] = {"title": "<i>mine</i>"}
    editor.open(graph)
    editor.run()
    expect(editor.popover).to_contain_text("It took")
    stages = {"load": 6, "text": 4, "encode": 0, "sample": 20, "decode": 9.9, "save": 0}
    times = {"seconds": 40, "stages": stages | {"other": 0.1}, "advice": "<i>This</i>."}
    times["nodes"] = {"4": {"stage": "decode", "seconds": 9.9}}
    saves = [{"node": "4", "summary": "PNG deflated", "ran_stock": False}]
    with calls_changed(editor, {}, times=times, saves=saves):
        editor.indicator.click()
        expect(editor.popover).to_contain_text("<i>mine</i> (node 4): PNG deflated")
        rows = editor.popover.locator(".halo-times tr")
        texts = ["Loading and set-up6.00 s15%", "Text encoding4.00 s10%", "Sampling20.0 s50%"]
        expect(rows).to_have_text([*texts, "Decoding9.90 s25%"])
        expect(rows.last).to_have_attribute("title", "<i>mine</i> (node 4): 9.90 s")
        expect(editor.popover.locator(".halo-advice")).to_have_text("To gain most: <i>This</i>.")
        bar = editor.popover.locator(".halo-stages")
        whole, sampling = bar.bounding_box(), bar.locator(".halo-in-sample").bounding_box()
        place = sampling["x"] - whole["x"], sampling["width"]
        assert place == pytest.approx((whole["width"] / 4, whole["width"] / 2), abs=1)
        editor.page.keyboard.press("Escape")


def test_compare_model_shows_its_table_and_its_pictures_if_it_has_a_vae(editor, sampling_graph):
    graph = {key: sampling_graph[key] for key in "136"}
    graph["2"] = node("VAELoader", vae_name="wan21.safetensors")
    given = {"model": ["1", 0], "positive": ["6", 0], "latent_image": ["3", 1], "vae": ["2", 0]}
    graph["4"] = node("HaloCompareModel", **given, steps=2, max_frames=1)
    editor.open(graph)
    editor.run()
    names = editor.panel.locator("td:first-child")
    expect(names).to_have_text(["stock", "stock, other attention", "Halo", "Halo fast"])
    expect(editor.panel).to_contain_text("from stock's result")
    expect(editor.preview.locator("img")).to_have_js_property("naturalWidth", 2 * 96)
    editor.assert_nothing_is_cut_off()
    assert editor.value(4, "seed") == 0

    editor.set_mode(2, "muted")
    editor.run()
    expect(editor.preview).to_have_count(0)
    expect(names).to_have_count(4)
    expect(editor.panel).not_to_contain_text("PSNR")


def test_passing_through_is_said_once(editor):
    graph = editor.decode_graph(vae_name="pixel_space")
    graph["3"] = editor.server.load(seeded_latent(1, 8, 8, channels=3)[:, :, 0])
    editor.open(graph)
    editor.run()
    expect(editor.panel).not_to_contain_text("Running")
    expect(editor.warnings).to_have_text([re.compile("Pixelspace")])
    assert editor.panel.inner_text().count("Pixelspace") == 1


def test_the_setting_runs_a_workflow_on_halo_and_the_indicator_shows_it(editor, sampling_graph):
    page, graph = editor.page, sampling_graph
    graph["2"] = node("VAELoader", vae_name="wan21.safetensors")
    graph["4"]["inputs"]["model"] = ["1", 0]
    graph["7"] = node("VAEDecode", samples=["4", 0], vae=["2", 0])
    graph["5"] = editor.server.save("7")
    editor.open(graph)
    indicator, calls = editor.indicator, editor.popover
    expect(indicator).to_be_hidden()

    editor.command("Comfy.ShowSettingsDialog")
    page.get_by_role("dialog").get_by_text("Halo", exact=True).click()
    fast = page.get_by_role("switch", name="Fast mode")
    for is_on in (True, False):
        with page.expect_response("**/settings/Halo.Fast"):
            fast.click()
        assert editor.server.get("/halo/automatic")["fast"] is is_on
    with page.expect_response("**/settings/Halo.Automatic"):
        page.get_by_role("switch", name="Use Halo in every workflow").click()
    page.keyboard.press("Escape")
    try:
        assert editor.server.get("/halo/automatic")["enabled"]
        editor.run()
        indicator.click()
        expect(calls).to_be_visible()
        expect(calls).to_contain_text(re.compile(r"Decoded 96x64, 5 frames.*VAE Decode \(node 7\)"))
        expect(calls).to_contain_text(re.compile(r"KSampler \(node 4\)Fused: \d+%"))
        expect(calls).to_contain_text("Automatic mode is on")
        expect(calls.locator(".halo-times")).to_contain_text(re.compile(r"Sampling[\d.]+ s\d+%"))
        indicator.click()
        expect(calls).to_be_hidden()
        indicator.click()
        expect(calls).to_be_visible()
        page.keyboard.press("Escape")
        expect(calls).to_be_hidden()
    finally:
        editor.server.switch(False)  # as another window does
    expect(calls).to_contain_text("Automatic mode is off")
    assert page.evaluate("app.extensionManager.setting.get('Halo.Automatic')") is False
    editor.run()
    expect(indicator).to_be_hidden()


def test_searching_for_a_trouble_finds_the_node(editor):
    editor.open(editor.decode_graph())
    # The editor ignores a double click whose clicks have one timestamp, as Playwright's can.
    editor.command("Workspace.SearchBox.Toggle")
    results = editor.page.get_by_test_id("result-item")
    for words in ("faster", "tiled", "out of memory", "oom", "low vram", "vae decode"):
        field = editor.page.get_by_placeholder("Add a node")
        field.fill("KSampler")
        expect(results.first).to_contain_text("KSampler")
        field.fill(words)
        expect(results.filter(has_text="Halo Patch VAE")).to_be_in_viewport()
    editor.page.keyboard.press("Escape")


def test_the_help_pages_fit_the_side_panel(editor):
    names = sorted(path.stem for path in ROOT.glob("web/docs/*.md"))
    editor.open({str(key): node(name) for key, name in enumerate(names, 1)})
    toggle = editor.page.get_by_role("button", name="Toggle properties panel")
    side, cut_off = editor.page.get_by_test_id("properties-panel"), []
    toggle.click()
    for key, name in enumerate(names, 1):
        editor.page.evaluate("id => app.canvas.selectNode(app.graph.getNodeById(id))", key)
        side.get_by_text("Info", exact=True).click()
        title = (ROOT / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8").split("\n")[0]
        expect(side.locator("h1")).to_have_text(title.removeprefix("# "))
        if side.locator(":has(> h1)").evaluate(
            "page => [page, ...page.children].some(e => e.scrollWidth > e.clientWidth + 1)"
        ):
            cut_off.append(name)
    toggle.click()
    assert not cut_off


@pytest.mark.parametrize(("typed", "kept"), [("0.04", 0.04), ("0.004", 0.01), ("0", 0)])
def test_a_small_budget_is_not_rounded_to_no_limit(editor, canvas, typed, kept):
    editor.open(editor.decode_graph())
    page = editor.page
    if canvas == "classic":
        expect(editor.panel).to_be_visible()
        page.mouse.click(
            *page.evaluate(
                """() => {
                    const {pos, size, widgets} = app.graph.getNodeById(2);
                    const {y} = widgets.find(({name}) => name === "vram_budget_gb");
                    return app.canvasPosToClientPos([pos[0] + size[0] / 2, pos[1] + y + 10]);
                }"""
            )
        )
        field = page.locator(".graphdialog input")
    else:
        field = page.locator("[data-node-id='2']").get_by_role("spinbutton")
    field.fill(typed)
    field.press("Enter")
    prompt = page.evaluate("app.graphToPrompt()")["output"]
    assert prompt["2"]["inputs"]["vram_budget_gb"] == kept


def test_the_comparison_is_readable_beside_the_parameters_panel(editor):
    editor.open(editor.decode_graph("HaloCompareVAE"))
    editor.run()
    comparison = editor.panel.filter(has=editor.page.locator("table"))
    first = comparison.locator(".halo-content > :first-child")
    expect(first).to_have_text(re.compile(r"[Aa]s (fast|long).*; the picture is unchanged\.$"))
    editor.assert_nothing_is_cut_off()
    size = comparison.bounding_box()

    editor.page.evaluate("app.canvas.selectNode(app.graph.getNodeById(4))")
    toggle = editor.page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    side = editor.page.get_by_test_id("properties-panel")
    expect(side).to_contain_text("max_frames")
    expect(side).not_to_contain_text("halo_panel")
    assert comparison.bounding_box() == pytest.approx(size, abs=1)
    toggle.click()

    for theme, sign in (("light", 1), ("dark", -1)):
        editor.set("Comfy.ColorPalette", theme)
        editor.page.wait_for_function(
            """sign => {
                const style = getComputedStyle(document.querySelector(".halo-panel"));
                const green = colour => colour.match(/\\d+/g)[1];
                return sign * (green(style.backgroundColor) - green(style.color)) > 120;
            }""",
            arg=sign,
        )


def test_the_video_node_shows_only_the_last_runs_clip_and_warnings(editor):
    prefix = uuid.uuid4().hex
    editor.open(editor.video_graph(f"{prefix}&amp;?"))
    saved = editor.workflow()["nodes"][3]["widgets_values"]
    renamed = editor.warnings.filter(has_text="filename_prefix")
    editor.run()
    expect(renamed).to_contain_text(f"changed to '{prefix}&amp;_'")
    expect(editor.playing(prefix)).to_have_count(1)
    editor.assert_nothing_is_cut_off()
    assert editor.workflow()["nodes"][3]["widgets_values"] == saved

    editor.change(4, "filename_prefix", "plain")
    editor.run()
    expect(editor.playing("plain")).to_have_count(1)
    expect(editor.playing(prefix)).to_have_count(0)
    expect(renamed).to_have_count(0)


def test_the_video_plays_on_its_node_and_holds_the_workflow(editor):
    graph = editor.video_graph("dropped")
    editor.open(graph)
    editor.run()
    editor.page.wait_for_function("document.querySelector('video')?.readyState >= 2")
    video = editor.page.locator("video").evaluate("v => [v.videoWidth, v.videoHeight, v.duration]")
    assert video == pytest.approx([96, 64, 5 / 16], abs=0.01)

    types = editor.page.evaluate(
        """async () => {
            const blob = await (await fetch(document.querySelector("video").currentSrc)).blob();
            app.graph.clear();
            await app.handleFile(new File([blob], "dropped.mp4", {type: "video/mp4"}));
            return app.graph.nodes.map(node => node.type);
        }"""
    )
    assert sorted(types) == sorted(entry["class_type"] for entry in graph.values())


def test_the_editor_reads_a_large_workflow_from_finished_and_partial_files(editor, tmp_path):
    workflow = large_workflow(2**21)
    writer = VideoWriter(tmp_path / "a.mp4", VideoSettings(16, "h264", 70, {"workflow": workflow}))
    writer.write(synthetic_clip(3, 32, 32))
    writer.stop()
    with indexed_copy(writer.path, writer.contents) as finished:
        for path in (writer.path, finished):
            read = editor.page.evaluate(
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


def test_the_prefix_expands_as_in_save_video(editor):
    prefix = "%date:yyyy%/%VAELoader.vae_name%_%Mine.vram_budget_gb%_%No.such%_%width%"
    graph = editor.decode_graph("HaloDecodeToVideo")
    graph["4"]["inputs"]["filename_prefix"] = prefix
    graph["5"] = node("SaveVideo", filename_prefix=prefix)
    editor.open(graph)
    prompt = editor.page.evaluate(
        """() => {
            app.graph.getNodeById(2).properties["Node name for S&R"] = "Mine";
            return app.graphToPrompt();
        }"""
    )
    ours, stock = (prompt["output"][key]["inputs"]["filename_prefix"] for key in "45")
    assert ours == stock == f"{date.today().year}/wan21.safetensors_1_%No.such%_%width%"
    assert json.dumps(prompt["workflow"]).count(prefix) >= 2


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_as_its_api_twin(editor, name):
    editor.open_tab(editor.server.get(f"/api/workflow_templates/ComfyUI-Halo/{name}.json"))
    prompt = editor.page.evaluate("app.graphToPrompt()")["output"]
    twin = json.loads((ROOT / "api_examples" / f"{name}.json").read_text(encoding="utf-8"))
    for entry in twin.values():  # an optional input that is left out has its default
        (info,) = editor.server.get(f"/object_info/{entry['class_type']}").values()
        for key, (_, *options) in info["input"].get("optional", {}).items():
            if options and "default" in options[0]:
                entry["inputs"].setdefault(key, options[0]["default"])
    for each in prompt.values():
        each["inputs"].pop("video-preview", None)  # Load Video adds it when its file has loaded
        if each["inputs"].get("format.codec") == "auto":  # later Save Video has it too
            del each["inputs"]["format.codec"]
    assert {key: node(each["class_type"], **each["inputs"]) for key, each in prompt.items()} == twin
