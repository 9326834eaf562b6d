"""Draws our throughput beside vLLM's, each as a share of the card's limit."""

from typing import Any

# Output tokens a second on one H100 80GB HBM3: (vLLM 0.26, the limit). docs/performance.md has the method.
REFERENCE = {
    ("llama-3.1-8b", "single"): (160, 203),
    ("llama-3.1-8b", "few"): (1_031, 1_325),
    ("llama-3.1-8b", "chat"): (11_548, 14_447),
    ("llama-3.1-8b", "steady"): (3_721, 4_524),
    ("llama-3.1-8b", "long"): (186, 210),
    ("llama-3.1-8b", "prefix"): (5_041, 9_433),
    ("llama-2-7b", "single"): (170, 229),
    ("llama-2-7b", "chat"): (6_282, 7_928),
    ("llama-3.2-1b", "single"): (485, 1_234),
    ("llama-3.2-1b", "chat"): (30_203, 78_719),
    ("llama-3.2-1b", "steady"): (11_757, 25_882),
}
_LEFT, _WIDTH, _TOP, _PITCH = 160, 500, 56, 40
_OURS, _THEIRS = "#1f6feb", "#9aa4b1"


def draw(rows: list[dict[str, Any]]) -> str:
    measured = {(row["server"], row["run"]): row for row in rows}
    rows = [measured[key] for key in REFERENCE if key in measured]
    right, bottom = _LEFT + _WIDTH, _TOP + _PITCH * len(rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Output tokens a second on one H100</text>',
        f'<text x="{_LEFT}" y="44" fill="{_OURS}">■ Slotline, through gRPC</text>',
        f'<text x="{_LEFT + 190}" y="44" fill="#6b7480">■ vLLM 0.26, in process</text>',
        f'<text x="{right + 6}" y="44">limit</text>',
        f'<path d="M{right} {_TOP - 4}V{bottom - 4}" stroke="black" stroke-dasharray="3"/>',
    ]
    for number, row in enumerate(rows):
        (theirs, limit), y = REFERENCE[row["server"], row["run"]], _TOP + _PITCH * number
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y + 20}" text-anchor="end">{row["server"]} {row["run"]}</text>'
        )
        parts.append(f'<text x="{right + 6}" y="{y + 20}">{limit:,}</text>')
        for top, value, colour in ((y, row["output_tok_s"], _OURS), (y + 16, theirs, _THEIRS)):
            length = round(_WIDTH * value / limit)
            parts.append(f'<rect x="{_LEFT}" y="{top}" width="{length}" height="15" fill="{colour}"/>')
            label = f'x="{_LEFT + length - 4}" y="{top + 12}" text-anchor="end" fill="white"'
            parts.append(f"<text {label}>{value:,.0f}</text>")
    size = f'width="{right + 64}" height="{bottom + 4}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
