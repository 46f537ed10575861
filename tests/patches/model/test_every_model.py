"""Every diffusion model of ComfyUI that can be built small equals stock, and is mostly fused."""

import pytest
from halo_support.coverage import coverage
from halo_support.zoo import MODELS

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.filterwarnings("ignore")]
WHOLLY_FUSED = {
    *("wan", "wan_vace", "wan_humo", "wan_animate2", "ltx23", "h3", "qwen_image_edit", "flux"),
    *("flux2", "z_image", "krea2", "hunyuan_video", "chroma", "cosmos2", "sdxl"),
}


def test_each_equals_stock_and_nine_in_ten_are_fused():
    found = {name: coverage(model) for name, model in MODELS.items()}
    assert {name: each.error for name, each in found.items() if not each.error < 2e-4} == {}
    assert [name for name in WHOLLY_FUSED & found.keys() if found[name].remarks] == []
    assert found["seedvr2"].share > 0.8
    assert sum(each.share >= 0.9 for each in found.values()) >= 0.9 * len(found)
