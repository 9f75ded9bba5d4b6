"""Draws CPU per chunk as an SVG bar chart."""

import statistics

from bench.gateways.commands import DIRECT
from bench.run import Result

_WIDTH, _LEFT, _SPAN, _ROW = 720, 170, 440, 20
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def svg(results: list[Result]) -> str:
    """Returns the chart, with one panel for single chunks and one for bursts."""
    shapes, y = (
        [_text(16, 28, "CPU per chunk, in microseconds (less is better)", 'font-size="16" font-weight="600"')],
        36,
    )
    for scenario in ("paced", "burst"):
        rows = [result for result in results if result.scenario == scenario and result.gateway != DIRECT]
        if not (costs := [result.figures["cpu_us"] for result in rows if result.figures]):
            continue
        # One far slower gateway would flatten the rest, so its bar is cut short and drawn with a gap.
        full = max(cost for cost in costs if cost <= 8 * statistics.median_low(costs))
        shapes.append(_text(16, y := y + 26, rows[0].title, 'font-weight="600"'))
        for name in dict.fromkeys(result.gateway for result in rows):
            shapes.append(_text(16, (y := y + 8) + _ROW, name))
            for result in (result for result in rows if result.gateway == name):
                shapes += _bar(result, y := y + _ROW, full)
        y += 12
    size = f'viewBox="0 0 {_WIDTH} {y + 8}" width="{_WIDTH}" height="{y + 8}"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2933"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def _bar(result: Result, y: int, full: float) -> list[str]:
    """Returns the shapes of one bar and its labels. A cost of `full` fills the chart's width."""
    label = _text(_LEFT - 8, y, _ENGINES[result.dialect], 'text-anchor="end" font-size="11" fill="#616e7c"')
    if not result.figures:
        return [label, _text(_LEFT, y, "failed")]
    cost = result.figures["cpu_us"]
    width = _SPAN * cost / full if cost <= full else _SPAN + 50
    colour = "#2563eb" if result.gateway == "thinkproxy" else "#9aa5b1"
    shapes = [label, f'<rect x="{_LEFT}" y="{y - 12}" width="{width:.1f}" height="15" rx="2" fill="{colour}"/>']
    if cost > full:
        shapes.append(f'<path d="M{_LEFT + _SPAN + 20} {y + 5}l8 -19" stroke="#fff" stroke-width="5"/>')
    return [*shapes, _text(_LEFT + width + 6, y, f"{cost:,.{0 if cost >= 100 else 1}f}")]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{text}</text>'
