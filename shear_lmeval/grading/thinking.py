"""Where a response's thinking ends."""

import re

_MARKERS = {
    "</think>": "<think>",
    "</thinking>": "<thinking>",
    "<|end_of_thought|>": "<|begin_of_thought|>",
    "[/THINK]": "[THINK]",
}
_OPENS_ALOUD = re.compile(r"\s*(?:(?:Okay|Alright|Ok), (?:so|let me|let['’]s see)\b|Hmm|嗯|好的，我)")
_SECOND_THOUGHTS = ("Wait,", "But wait", "Hmm", "Hold on,", "Let me double-check")


def thinking_markers(think_end: str | None) -> dict[str, str]:
    """Each marker that ends thinking, with the one that opens it."""
    return ({think_end: think_end.replace("/", "", 1)} if think_end else {}) | _MARKERS


def after_thinking(response: str, prompt: str, think_end: str | None) -> str | None:
    """What follows the thinking: all of `response` if it has none, and None if the thinking never ends."""
    markers = thinking_markers(think_end)
    openers = [opener for closer, opener in markers.items() if opener != closer]

    def tail(text: str) -> str:
        for closer in markers:
            text = text.rpartition(closer)[2]
        return text

    text = tail(response)
    # A space follows a marker that the prompt only mentions, as in "use <think> tags".
    opened = tail(prompt) if len(text) == len(response) else ""
    if any(opener in text or re.search(re.escape(opener) + r"(?! \S)", opened) for opener in openers):
        return None
    return text


def thinks_aloud(text: str) -> bool:
    """Whether `text` reads like a reasoning model's thinking."""
    return bool(_OPENS_ALOUD.match(text)) or any(cue in text for cue in _SECOND_THOUGHTS)
