"""What the nodes show is their tab's last run, on the classic canvas and in Nodes 2.0."""

import re
import time
import uuid

import pytest
import torch
from halo_support import seeded_latent, synthetic_clip
from halo_support.server import node

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

SETUPS = [("1.62", "nodes2")]
DECODED = "Decoded 96x64, 5 frames in"
WAITING = "Run the workflow to see what Halo did."


def use_latent(editor, latent):
    editor.change(3, "name", editor.server.load(latent)["inputs"]["name"])


def held(editor, graph):
    """Makes node 4 wait until the file that is returned exists."""
    gate = editor.server.input / uuid.uuid4().hex
    graph["6"] = node("ProbeWait", samples=["3", 1], name=gate.name)
    graph["4"]["inputs"]["samples"] = ["6", 0]
    return gate


def test_calls_clips_and_pictures_outlast_undo_a_tab_switch_and_a_reload(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    graph["5"] = node("HaloCompareVAE", samples=["3", 1], vae=["1", 0], max_frames=1, max_size=32)
    tab = editor.open(graph)

    def expect_shown(call, clip):
        expect(editor.panel.filter(has_text=call)).to_have_count(1)
        expect(editor.preview.locator("img")).to_have_js_property("naturalHeight", 32)
        expect(editor.playing(f"{prefix}_0000{clip}")).to_have_count(1)
        editor.assert_nothing_is_cut_off()

    size = editor.workflow()["nodes"][1]["size"]
    expect(editor.panel.filter(has_text=WAITING)).to_have_count(1)
    editor.run()
    expect_shown(DECODED, 1)
    assert editor.workflow()["nodes"][1]["size"] == size

    for budget in (2, 3):
        editor.change(2, "vram_budget_gb", budget)
    for budget in (2, 1):  # a panel that grows back must not count as an edit to undo
        editor.command("Comfy.Undo")
        expect_shown(DECODED, 1)
        editor.click_on_nothing()
        assert editor.value(2, "vram_budget_gb") == budget
    use_latent(editor, seeded_latent(1, 4, 6))
    editor.run()
    expect_shown("Decoded 48x32 in", 2)

    editor.command("Comfy.NewBlankWorkflow")
    expect(editor.panel).to_have_count(0)
    editor.switch_to(tab)
    expect_shown("Decoded 48x32 in", 2)
    editor.page.wait_for_timeout(1000)  # the editor saves its tabs after a pause
    editor.load()
    expect_shown("Decoded 48x32 in", 2)


def test_a_cached_run_shows_the_call_that_made_its_result(editor):
    editor.open(editor.decode_graph())
    first = editor.value(3, "name")
    editor.run()
    use_latent(editor, seeded_latent(1, 4, 6))
    editor.run()
    expect(editor.panel).to_contain_text("Decoded 48x32 in")
    expect(editor.panel).not_to_contain_text("cached")

    editor.change(3, "name", first)
    editor.run()
    expect(editor.panel).to_contain_text(re.compile(f"{DECODED}.*cached from the run at"))


def test_a_call_stays_in_its_own_tab_even_beside_a_copy(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    gate = held(editor, graph)
    tab = editor.open(graph)
    editor.start()
    expect(editor.panel).to_contain_text("Running")
    editor.open_tab(editor.workflow())  # with the same id, as when a file is opened twice
    expect(editor.panel).to_have_text(WAITING)
    gate.touch()
    editor.wait()
    editor.page.wait_for_timeout(1000)
    expect(editor.panel).to_have_text(WAITING)
    expect(editor.playing(prefix)).to_have_count(0)

    editor.switch_to(tab)
    expect(editor.panel).to_contain_text(DECODED)
    expect(editor.playing(prefix)).to_have_count(1)


def test_a_run_that_did_not_succeed_replaces_the_last_success(editor):
    graph = editor.decode_graph()
    graph["4"]["_meta"] = {"title": "<b>mine</b>"}
    gate = held(editor, graph)
    gate.touch()
    editor.open(graph)

    def succeed():
        use_latent(editor, seeded_latent(2, 8, 12))
        editor.run()
        expect(editor.panel).to_contain_text(DECODED)

    def expect_only(text):
        expect(editor.panel).to_contain_text(text)
        expect(editor.panel).not_to_contain_text("Decoded")
        editor.page.keyboard.press("Escape")  # closes the editor's own account of an error

    succeed()
    use_latent(editor, seeded_latent(2, 8, 12, channels=4))
    editor.run("error")
    expect_only(re.compile(r"failed in <b>mine</b> \(node 4\)\..*choose the VAE that belongs"))
    expect(editor.indicator).to_be_visible()
    expect(editor.popover).to_contain_text("choose the VAE that belongs")

    succeed()
    gate.unlink()
    use_latent(editor, seeded_latent(2, 8, 12))
    editor.start()
    expect_only("Running")
    editor.cancel()
    expect_only("The last run was cancelled.")
    gate.touch()

    succeed()
    editor.change(2, "vram_budget_gb", -1)
    editor.start()
    expect_only("ComfyUI did not accept the last run.")

    editor.set_mode(2, "bypassed")
    editor.run()
    expect(editor.panel).to_have_text("This node took no part in the last run.")


def test_the_model_report_names_each_sampler_and_stays(editor, sampling_graph):
    second = sampling_graph["4"]["inputs"] | {"latent_image": ["4", 0]}
    editor.open(sampling_graph | {"7": node("KSampler", **second), "5": editor.server.save("7")})
    for sampler in (4, 7):
        editor.change(sampler, "control_after_generate", "fixed")
    editor.run()
    expect(editor.panel).not_to_contain_text("Running")
    expect(editor.panel).to_contain_text(re.compile(r"as they ran.*\(node 4\).*\(node 7\)"))
    (run,) = editor.server.get("/halo/prompts?limit=1")
    for line in run["models"][-1]["summary"].splitlines():
        expect(editor.panel).to_contain_text(line)
    editor.assert_nothing_is_cut_off()
    assert not editor.page.evaluate(
        "app.graph.getNodeById(2).widgets.some(({name}) => name.startsWith('$$'))"
    ), "the editor's own progress text would say it a second time"

    editor.run()
    expect(editor.panel).to_contain_text(re.compile(r"\(node 4\) · cached.*\(node 7\) · cached"))


def test_each_clip_of_a_finished_or_cancelled_batch_can_be_played(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    graph["3"] = editor.server.load(seeded_latent(2, 4, 4).repeat(2, 1, 1, 1, 1))
    editor.open(graph)

    def expect_clips(*names):
        buttons = editor.preview.get_by_role("button")
        expect(buttons).to_have_count(len(names))
        for button, name in zip(buttons.all(), names, strict=True):
            button.click()
            expect(editor.playing(f"{prefix}_{name}")).to_have_js_property("videoWidth", 32)

    editor.run()
    expect_clips("00001_.mp4", "00002_.mp4")

    use_latent(editor, torch.cat([seeded_latent(61, 4, 4)] * 2))
    editor.start()
    second, deadline = editor.server.output / f"{prefix}_00004_.partial.mp4", time.monotonic() + 120
    while not (second.exists() and b"mdat" in second.read_bytes()) and time.monotonic() < deadline:
        time.sleep(0.01)
    editor.cancel()
    expect_clips("00003_.mp4", second.name.removeprefix(f"{prefix}_"))
    expect(editor.warnings.filter(has_text=second.name)).to_have_count(1)


def test_a_sequence_names_its_folder_and_assets_offers_its_frames(editor):
    graph = editor.video_graph(f"stills/{(prefix := uuid.uuid4().hex)}")
    graph["4"]["inputs"]["codec"] = "png_sequence"
    editor.open(graph)
    editor.run()
    expect(editor.panel.filter(has_text=f"frames are in stills/{prefix}_00001_,")).to_have_count(1)

    editor.command("Workspace.ToggleSidebarTab.assets")
    try:
        expect(editor.page.get_by_text(f"Lossy preview of {prefix}").first).to_be_visible()
        editor.page.get_by_role("button", name="See more outputs").first.click()
        frame = editor.page.locator(f"img[src*='{prefix}'][src*='000005.png']")
        expect(frame).to_have_js_property("naturalWidth", 96)
    finally:
        editor.command("Workspace.ToggleSidebarTab.assets")


def test_a_folder_that_cannot_be_made_is_said_in_words(editor):
    (editor.server.output / (name := uuid.uuid4().hex)).touch()
    editor.open(editor.video_graph(f"{name}/clip"))
    editor.run("error")
    advice = editor.warnings.filter(has_text=name)
    expect(advice).to_contain_text("The last run failed in Halo Decode to Video (node 4).")
    expect(advice).not_to_contain_text("Errno")
    expect(editor.indicator).to_be_visible()
    editor.page.keyboard.press("Escape")


def test_a_panel_inside_a_subgraph_gets_its_call(editor):
    editor.open(editor.decode_graph())
    editor.page.evaluate(
        """() => {
            const patch = app.graph.getNodeById(2);
            const {subgraph, node} = app.graph.convertToSubgraph(new Set([patch]));
            app.canvas.openSubgraph(subgraph, node);
        }"""
    )
    try:
        editor.run()
        expect(editor.panel).to_contain_text(DECODED)
    finally:
        editor.page.evaluate("app.canvas.setGraph(app.rootGraph)")


def test_another_branch_leaves_the_clip_and_is_all_that_the_run_lists(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    graph["5"] = node("VAEDecode", samples=["3", 1], vae=["2", 0])
    graph["6"] = editor.server.save("5")
    editor.open(graph)
    editor.run()
    expect(editor.popover).to_contain_text("(node 5)")

    editor.set_mode(6, "muted")
    editor.run()
    expect(editor.popover).to_contain_text("(node 4) · cached")
    expect(editor.popover).not_to_contain_text("(node 5)")

    editor.set_mode(6, "on")
    editor.set_mode(4, "muted")
    editor.run()
    expect(editor.popover).not_to_contain_text("(node 4)")
    expect(editor.panel.filter(has_text=re.compile("^From the run at"))).to_have_count(1)
    expect(editor.playing(prefix)).to_have_count(1)


def test_a_failed_comparison_shows_its_advice_and_no_old_picture(editor):
    graph = editor.decode_graph("HaloCompareVAE")
    graph["4"]["inputs"] |= {"max_frames": 1, "max_size": 32}
    editor.open(graph)
    editor.run()
    pictures = editor.page.locator("img[src*='ComfyUI_temp']:visible")
    expect(pictures).to_have_count(1)
    use_latent(editor, seeded_latent(1, 4, 4, channels=4))
    editor.run("error")
    expect(editor.warnings.filter(has_text="belongs to another model")).to_have_count(1)
    expect(pictures).to_have_count(0)
    editor.page.keyboard.press("Escape")


def test_a_file_that_the_browser_cannot_play_is_named_and_is_no_error(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    graph["4"]["inputs"]["codec"] = "prores_422_hq"
    editor.open(graph)
    editor.run()
    expect(editor.preview).to_contain_text(f"This browser cannot play {prefix}_00001_.mov")
    expect(editor.warnings.filter(has_text=prefix)).to_have_count(0)
    expect(editor.page.locator("[data-node-id='4']").get_by_role("alert")).to_have_count(0)


def test_the_encoders_warning_shows_outside_its_subgraph_and_when_it_is_cached(editor):
    graph = editor.decode_graph() | {"6": node("CreateVideo", images=["3", 0], fps=16)}
    graph["3"] = editor.server.load(synthetic_clip(5, 32, 32))
    graph["4"] = node("HaloEncodeFromVideo", video=["6", 0], vae=["1", 0], frame_count=9)
    del graph["2"]
    editor.open(graph)
    editor.page.evaluate("void app.graph.convertToSubgraph(new Set([app.graph.getNodeById(4)]))")
    warnings = editor.warnings.locator("visible=true")

    def saved_subgraph_node():
        (saved,) = (each for each in editor.workflow()["nodes"] if each["id"] > 6)
        return [saved.get(name) or None for name in ("widgets_values", "properties", "inputs")]

    before = saved_subgraph_node()
    for _ in ("made", "cached"):
        editor.run()
        (run,) = editor.server.get("/halo/prompts?limit=1")
        ((key, output),) = run["outputs"].items()
        expect(editor.popover).not_to_contain_text("Running")
        expect(editor.popover).to_contain_text(f"(node {key}){output['warnings'][0]}")
        expect(editor.indicator).to_be_visible()
        expect(editor.page.locator("html")).to_have_attribute("data-halo", "warning")
        expect(warnings).to_have_text(output["warnings"])
    assert key in run["cached"] and saved_subgraph_node() == before

    editor.change(3, "name", editor.server.load(synthetic_clip(9, 32, 32))["inputs"]["name"])
    editor.run()
    expect(warnings).to_have_text(output["warnings"][1:])
