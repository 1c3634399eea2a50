"""Draws the results of `./bench --json` as SVG: each of keelet's figures as a share of the kubelet's."""

import argparse
import json
from html import escape
from pathlib import Path

from .targets import TARGETS

LABELS, BARS, MARGIN, ROW = 330, 400, 20, 24  # pixels
SHOWN = ["pod start, median (ms)", "pod stop, median (ms)", *TARGETS]


def bar(top: int, figure: str, share: float) -> str:
    end = LABELS + BARS * share
    shapes = [f'<text x="{LABELS - 10}" y="{top + 13}" text-anchor="end">{escape(figure.partition(" (")[0])}</text>',
              f'<rect x="{LABELS}" y="{top}" width="{BARS}" height="17" fill="#e3e6ea"/>',
              f'<rect x="{LABELS}" y="{top}" width="{end - LABELS:.1f}" height="17" fill="#1f6feb"/>',
              f'<text x="{max(end, LABELS + BARS) + 8:.1f}" y="{top + 13}">{share:.2g}</text>']
    if figure in TARGETS:
        shapes.append(f'<path d="M{LABELS + BARS * TARGETS[figure]:.1f} {top - 2}v21" stroke="#000" stroke-width="2"/>')
    return "".join(shapes)


def chart(table: dict[str, dict[str, float]]) -> str:
    shares = {figure: row.get("ratio") or row["agent"] / row["reference"]
              for figure in SHOWN if (row := table.get(figure))}
    width, height = LABELS + BARS + 70, 3 * MARGIN + ROW * len(shares)
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{width // 2}" y="{MARGIN + 5}" text-anchor="middle" font-weight="bold">'
        'keelet (blue) as a share of the kubelet (grey). Shorter is better; a line marks the target.</text>',
        *(bar(2 * MARGIN + ROW * index, *row) for index, row in enumerate(shares.items())),
        "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser("./bench chart", description=__doc__)
    parser.add_argument("results", type=Path)
    results = parser.parse_args().results
    try:
        print(chart(json.loads(results.read_text())))
    except (OSError, ValueError, LookupError, AttributeError, TypeError, ZeroDivisionError) as error:
        parser.error(f"{results} does not hold the results of both agents: {error!r}")


if __name__ == "__main__":
    main()
