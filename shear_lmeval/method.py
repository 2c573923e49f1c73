"""Puts a method together from its settings: the tap that edits, and the procedure that answers."""

from dataclasses import replace
from typing import Any

from shear_lmeval.editing.artifact import Artifact
from shear_lmeval.editing.editor import Editor
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.question import Procedure, Question, digest, single
from shear_lmeval.generation.text import Codec
from shear_lmeval.settings import Settings
from shear_lmeval.voting.procedures import consistency, vote

PROCEDURES = {"vote": vote, "consistency": consistency}


def edit_scale(settings: Settings, artifact: Artifact) -> float:
    """What α is multiplied by. At 0 the probe only reads."""
    if settings.edit != "shear_scaled":
        return float(settings.edit == "shear")
    if artifact.info.edit_size is None:
        raise ShearError(
            "shear_scaled needs the artifact's edit_size, and this one has none: use method=shear"
        )
    return settings.strength / artifact.info.edit_size


class Method:
    def __init__(self, settings: Settings, artifact: Artifact | None, codec: Codec) -> None:
        self._settings, self._artifact, self._codec = settings, artifact, codec
        self.tap: Editor | None = None
        if artifact:
            self.tap = artifact.editor(
                codec.texts, codec.think_end, settings.control, edit_scale(settings, artifact)
            )

    def procedure(self, question: Question) -> Procedure:
        kind = self._settings.vote
        return PROCEDURES[kind](question, self._settings) if kind else single(question)

    def key(self, question: Question) -> str:
        """Equal for two questions that this method answers alike."""
        if not (question.sampling.temperature or self._settings.vote):
            question = replace(question, seed=(0, 0))
        return digest({name: value for name, value in vars(question).items() if name != "codec"})

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = {
            "settings": self._settings.resolved() | {"think_end": self._codec.think_end}
        }
        if artifact := self._artifact:
            fields = artifact.info.model_dump(include={"model", "layer", "anchor", "tau_low", "tau_high"})
            described["artifact"] = fields | {"sha256": artifact.sha256}
            described["alpha_scale"] = edit_scale(self._settings, artifact)
        return described
