"""Where a trace's reasoning is cut into subthoughts."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# From Hammoud et al., "Beyond the Last Answer".
MARKERS = (
    *("Wait", "Alternatively", "Another angle", "Another approach", "But wait", "Hold on", "Hmm", "Maybe"),
    *("Looking back", "Okay", "Let me", "First", "Then", "Alright", "Got it", "I don't see any errors"),
    *("I think", "Let me double-check", "Let's see", "Now", "Remember", "Seems solid", "Similarly", "So"),
    *("Starting", "That's correct", "That seems right", "Therefore", "Thus"),
)
PARAGRAPH = re.compile(r"\n\n\s*(?P<cut>)(?=\S)")


def marker_pattern(markers: Iterable[str]) -> re.Pattern[str]:
    """Whole words, longest first. A script that has no spaces between words has no word boundaries."""
    letter = r"[^\W\u2e80-\ud7ff]"

    def whole(marker: str) -> str:
        before = f"(?<!{letter})" if re.match(letter, marker[0]) else ""
        after = f"(?!{letter})" if re.match(letter, marker[-1]) else ""
        return before + re.escape(marker) + after

    return re.compile(f"(?P<cut>)(?:{'|'.join(map(whole, sorted(markers, key=len, reverse=True)))})")


def subthought_ends(text: str, pattern: re.Pattern[str], think_markers: dict[str, str]) -> list[int]:
    """The offset at which each subthought ends: before each marker, and last at the end of the reasoning.

    `think_markers` maps each marker that ends the thinking to the one that opens it.
    """
    end = min((at for closer in think_markers if (at := text.find(closer)) >= 0), default=len(text))
    openers = "|".join(map(re.escape, think_markers.values()))
    opening = re.match(rf"\s*(?:{openers})?\s*", text)
    begin = opening.end() if opening else 0
    return [*(at for match in pattern.finditer(text, 0, end) if (at := match.start("cut")) > begin), end]


def spread(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` items: the middle one of each of `count` equal stretches."""
    if count is None or count >= len(items):
        return list(items)
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]
