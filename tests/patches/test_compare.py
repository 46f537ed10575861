"""The comparison on a machine that is short of memory."""

from halo_support import latent_for

from comfy_halo.patches.compare import compare


def test_blended_tiles_are_never_called_unchanged(small, machine):
    vae = small("wan21")
    machine.area = 3 * 12
    comparison, _ = compare(vae, latent_for(vae, 1, 3, 20), max_frames=0, max_size=0)
    tiles = comparison.rows[1].tiles
    assert tiles > 1
    assert f"because {tiles} tiles were blended" in comparison.verdict
