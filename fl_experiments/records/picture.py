"""The picture of a partition: a bar for each client, split by class. matplotlib starts too slowly for it."""

import colorsys
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MOST_CLIENTS = 100
_WIDTH = 720
_HEIGHT = 360
_LEFT = 56
_TOP = 34
_BOTTOM = 30
_LEGEND = 130
_LISTED_CLASSES = 16
_MOST_LABELS = 25


def partition_png(counts: np.ndarray, clients: Sequence[str], classes: Sequence[str], total_clients: int) -> bytes:
    """The picture as a PNG file. `counts` is clients × classes, for the first `clients` of `total_clients`."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), (255, 255, 255))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    right = _WIDTH - _LEGEND
    floor = _HEIGHT - _BOTTOM
    tallest = max(int(counts.sum(1).max()), 1)
    scale = (floor - _TOP) / tallest
    slot = (right - _LEFT) / len(clients)

    def write(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), " ".join(text.split()), fill=(40, 40, 40), font=font, anchor=anchor)

    shown = f" (the first {len(clients)} of {total_clients:,})" if total_clients > len(clients) else ""
    write(_LEFT, 10, f"Training rows of each client{shown}", "la")
    for rows in sorted({0, tallest // 2, tallest}):
        draw.line([(_LEFT, floor - rows * scale), (right, floor - rows * scale)], fill=(215, 215, 215))
        write(_LEFT - 6, floor - rows * scale, f"{rows:,}", "rm")

    labelled_every = math.ceil(len(clients) / _MOST_LABELS)
    for number, (name, row) in enumerate(zip(clients, counts, strict=True)):
        left = _LEFT + (number + 0.1) * slot
        tops = floor - np.cumsum(row) * scale
        for label in np.flatnonzero(row).tolist():
            bottom = tops[label] + row[label] * scale
            draw.rectangle([left, tops[label], left + 0.8 * slot, bottom], fill=_colour(label))
        if number % labelled_every == 0:
            write(left + 0.4 * slot, floor + 6, name[: int(slot * labelled_every / 7)], "ma")

    for label, name in enumerate(classes[:_LISTED_CLASSES]):
        draw.rectangle([right + 14, _TOP + 18 * label, right + 26, _TOP + 18 * label + 12], fill=_colour(label))
        write(right + 32, _TOP + 18 * label - 1, name[:14], "la")

    encoded = io.BytesIO()
    image.quantize(method=Image.Quantize.FASTOCTREE).save(encoded, "PNG")
    return encoded.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbours differ."""
    channels = colorsys.hsv_to_rgb(0.58 + label * 0.381966, 0.5 + 0.25 * (label % 2), 0.9 - 0.12 * (label % 3))
    return tuple(round(255 * channel) for channel in channels)
