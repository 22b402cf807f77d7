"""A bar for each ratio to the fastest peer, as SVG."""

import math

LEFT, ONE, ROW = 10, 340, 26
# For each factor of ten.
DECADE = 190
# A label, the peer and the ratio.
Row = tuple[str, str, float]


def draw(ratios: list[Row]) -> str:
    height = ROW * (len(ratios) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}" style="font: 14px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Times as fast as the fastest peer, on a logarithmic scale</text>',
    ]
    for row, (label, peer, ratio) in enumerate(ratios, 1):
        top, end = ROW * row + 12, ONE + round(DECADE * math.log10(ratio))
        colour = "#2a7ab0" if ratio >= 1 else "#c9711f"
        parts += [
            f'<text x="{LEFT}" y="{top + 14}">{label}</text>',
            f'<rect x="{min(ONE, end)}" y="{top}" width="{abs(end - ONE)}" height="18" fill="{colour}"/>',
            f'<text x="{max(ONE, end) + 6}" y="{top + 14}">{ratio:.2f}\u00d7 {peer}</text>',
        ]
    return "\n".join([*parts, f'<path d="M{ONE} {ROW + 6}V{height - 10}" stroke="#555"/>', "</svg>", ""])
