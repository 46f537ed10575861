"""What `filename_prefix` becomes."""

import random
import re
from datetime import datetime
from pathlib import Path

import pytest
from halo_support.server import node

from comfy_halo.patches.video.names import expand, portable

PROMPT = {
    "1": node("KSampler", seed=2**63, cfg=8.0, denoise=0.5, model=["2", 0], on=True),
    "2": node("Text", text="a/b: \\1 %date:yy% 雪") | {"_meta": {"title": "My words"}},
    "3": node("KSampler", seed=1) | {"_meta": {"title": "Text"}},
}


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("%date:yyyy-MM-dd%/%date:hhmmss%", "2031-02-03/140506"),
        ("%date:yy_M_d_h_m_s_yyy_T%", "31_2_3_14_5_6_yyy_T"),
        ("%date:yyyy/MM.dd%", "2031/02.03"),
        ("%KSampler.seed%_%KSampler.cfg%_%KSampler.denoise%", "9223372036854775808_8_0.5"),
        ("%KSampler.on%", "true"),
        ("%My words.text%", "a_b_ _1 %date_yy% 雪"),
        ("%Text.seed%%KSampler.model%%No.such%%a.b.c%%width% 100%", None),
    ],
)
def test_placeholders_expand_without_the_editor(prefix: str, expected: str | None) -> None:
    assert expand(prefix, PROMPT, datetime(2031, 2, 3, 14, 5, 6)) == (expected or prefix)


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("video/naïve 雪 🎬 [1] {x} 100% $HOME", None),
        ("console/con", None),
        ('14:05/a<b>"c"|d?*\t\0\ud83c', "14_05/a_b__c__d_____"),
        ("CON/nul.txt/Com1 .x/LPT²/aux.b", "CON_/nul_.txt/Com1_ .x/LPT²_/aux_.b"),
        ("dot./space /.../wait...", "dot_/space_/.._/wait__."),
    ],
)
def test_only_what_windows_forbids_is_changed(prefix: str, expected: str | None) -> None:
    warnings: list[str] = []
    assert portable(prefix, "/output", warnings.append) == (expected or prefix)
    assert len(warnings) == (expected is not None)


def test_any_spelling_of_a_path_inside_the_folder_is_taken(tmp_path: Path) -> None:
    for prefix in ("a\\b", "a//b/", "./c/../a/b", str(tmp_path / "a" / "b")):
        assert portable(prefix, str(tmp_path), pytest.fail) == "a/b"
    assert portable("", str(tmp_path), pytest.fail) == "Halo"


@pytest.mark.parametrize("prefix", ["..", "../a", "a/../../b", "..\\a", "/a", "../output2/a"])
def test_a_path_outside_the_folder_is_refused(prefix: str) -> None:
    with pytest.raises(ValueError, match="outside the output folder"):
        portable(prefix, "/output", pytest.fail)


def test_any_text_gives_a_valid_path() -> None:
    chance = random.Random(0)
    pieces = [*"/\\. :?a\n\udc00", "con", "NUL", "雪" * 50, "🎬" * 40, "x" * 99, "/b" * 30]
    for _ in range(2000):
        prefix = "ab" + "".join(chance.choices(pieces, k=chance.randrange(14)))
        if ".." in re.split(r"[/\\]", prefix):
            continue
        path = f"/output/{portable(prefix, '/output', lambda _: None)}_00001_.partial.mp4"
        assert len(path.encode("utf-16-le")) // 2 < 260
        for part in path.split("/")[1:]:
            assert 0 < len(part.encode()) < 256
            assert not re.search(r'[<>:"\\|?*\x00-\x1f]|[. ]$', part)
            assert part.partition(".")[0].rstrip().upper() not in ("CON", "NUL")
