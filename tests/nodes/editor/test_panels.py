"""What the nodes show is their tab's last run, on the classic canvas and in Nodes 2.0."""

import re
import uuid

import pytest
from halo_support import seeded_latent
from halo_support.server import node

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

SETUPS = [("later", "nodes2")]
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


def test_a_call_and_its_clip_outlast_undo_a_tab_switch_and_a_reload(editor):
    tab = editor.open(editor.video_graph(prefix := uuid.uuid4().hex))

    def expect_shown(call, clip):
        expect(editor.panel).to_contain_text(call)
        expect(editor.playing(f"{prefix}_0000{clip}")).to_have_count(1)
        editor.assert_nothing_is_cut_off()

    size = editor.workflow()["nodes"][1]["size"]
    expect(editor.panel).to_have_text(WAITING)
    editor.run()
    expect_shown(DECODED, 1)
    assert editor.workflow()["nodes"][1]["size"] == size

    editor.click_on_nothing()  # the editor's own preview has grown its node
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
    expect_only("The last run failed in <b>mine</b> (node 4).")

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

    editor.page.evaluate("app.graph.getNodeById(2).mode = 4")  # bypassed
    editor.run()
    expect(editor.panel).to_have_text("This node took no part in the last run.")


def test_the_model_report_stays_when_the_run_has_ended(editor, sampling_graph):
    editor.open(sampling_graph)
    editor.change(4, "control_after_generate", "fixed")
    editor.run()
    expect(editor.panel).not_to_contain_text("Running")
    expect(editor.panel).to_contain_text(re.compile(r"as they ran.*KSampler.*\d+ layers: Halo"))
    editor.assert_nothing_is_cut_off()
    assert not editor.page.evaluate(
        "app.graph.getNodeById(2).widgets.some(({name}) => name.startsWith('$$'))"
    ), "the editor's own progress text would say it a second time"

    editor.run()
    expect(editor.panel).to_contain_text(re.compile(r"cached from.*\d+ layers: Halo"))


def test_cancel_shows_the_partial_video(editor):
    graph = editor.video_graph(prefix := uuid.uuid4().hex)
    graph["3"] = editor.server.load(seeded_latent(201, 8, 8))
    editor.open(graph)
    editor.page.evaluate(
        """() => {
            window.done = 0;
            app.api.addEventListener("progress", ({detail}) => (done = detail.value / detail.max));
        }"""
    )
    editor.start()
    editor.page.wait_for_function("done > 0.025", timeout=120_000)
    editor.cancel()

    video = editor.playing(".partial.")
    expect(video).to_have_attribute("src", re.compile(prefix))
    expect(video).to_have_js_property("videoWidth", 64)
    expect(editor.warnings.filter(has_text=prefix)).to_have_count(1)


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
