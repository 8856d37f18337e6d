"""An SVG of every contender's rate at preparing and at loading."""

from html import escape
from statistics import median

from .contenders import NAMES, OURS, PEERS
from .plan import Row
from .report import figures, number
from .results import Results

_WIDTH = 640
_BARS_LEFT = 170
_LONGEST_BAR = 400
_LINE = 22


def chart(rows: list[Row], results: Results, footer: str) -> str:
    """A panel for the first preparing row, and one for the first loading row."""
    parts, y = [], 6
    for measure in ("prepare", "load"):
        measured = [r for r in rows if r.is_rate and r.ours.measure == measure]
        if not measured or measured[0].ours not in results.outcomes:
            continue
        first = measured[0]
        y += _LINE
        parts.append(_text(16, y, f"{first.label} ({first.unit})", 'font-weight="bold"'))
        rates = _rates([row for row in measured if row.ours == first.ours], results)
        for contender, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += _LINE
            parts += _bar(contender, rate, rate / max(rates.values()), y)
        y += _LINE // 2
    parts.append(_text(16, y + 14, footer, 'font-size="11" fill="#59636e"'))
    height = y + 28
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">\n'
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _rates(rows: list[Row], results: Results) -> dict[str, float]:
    """Each contender's median at its best setting."""
    rates: dict[str, float] = {}
    for row in rows:
        for job in filter(results.outcomes.__contains__, (row.ours, *(row.against or ()))):
            rate = median(figures(job, row, results))
            rates[job.contender] = max(rate, rates.get(job.contender, 0))
    return rates


def _bar(contender: str, rate: float, share: float, y: int) -> list[str]:
    colour = "#0969da" if contender == OURS else "#818b98" if contender in PEERS else "#d1d9e0"
    weight = 'font-weight="bold"' if contender == OURS else ""
    length = round(share * _LONGEST_BAR, 1)
    return [
        _text(_BARS_LEFT - 8, y, NAMES[contender], f'text-anchor="end" {weight}'),
        f'<rect x="{_BARS_LEFT}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
        _text(_BARS_LEFT + length + 6, y, number(rate), weight),
    ]


def _text(x: float, y: int, content: str, attributes: str) -> str:
    return f'<text x="{x:g}" y="{y}" {attributes}>{escape(content)}</text>'
