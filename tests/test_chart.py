"""The README's chart shows the figures that docs/performance.md holds now."""

from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")

from asv_benchmarks import chart

RATIOS = chart.training_ratios(chart.PAGE.read_text(encoding="utf-8"))


def test_the_chart_shows_the_current_figures():
    texts = [element.text for element in ElementTree.parse(chart.CHART).findall(".//{*}text")]
    one, two = RATIOS.values()
    advice = "run python -m asv_benchmarks.chart"
    assert len(one) == 12
    assert [text for text in texts if ", batch " in text] == list(one), advice
    assert [text for text in texts if text.endswith("×")] == [*one.values(), *two.values()], advice


def test_the_same_figures_draw_the_same_file(tmp_path):
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    chart.draw(RATIOS, first)
    chart.draw(RATIOS, second)
    assert first.read_bytes() == second.read_bytes()
