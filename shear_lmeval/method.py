"""Puts a method together from its settings: the tap that edits, and the procedure that answers."""

from dataclasses import replace
from typing import Any

from shear_lmeval.editing.artifact import Artifact
from shear_lmeval.editing.editor import Editor, TokenEditor
from shear_lmeval.editing.steps import THINK_END, StepRule
from shear_lmeval.errors import ShearError
from shear_lmeval.generation.question import Procedure, Question, digest, single
from shear_lmeval.generation.text import Codec
from shear_lmeval.pieces import Edit
from shear_lmeval.pieces.baselines import thinking_end
from shear_lmeval.response import Record
from shear_lmeval.settings import Settings
from shear_lmeval.voting.procedures import consistency, vote

PROCEDURES = {"vote": vote, "consistency": consistency}


def make_edit(settings: Settings, artifact: Artifact) -> Edit:
    info = artifact.info
    edit = Edit(artifact.direction, settings.control, (info.tau_low, info.tau_high), info.edit_size)
    for piece in settings.pieces("edit"):
        edit = piece.apply(edit, info, settings)
    return edit


def edit_scale(settings: Settings, artifact: Artifact) -> float:
    """What α is multiplied by. At 0 the probe only reads."""
    size = make_edit(settings, artifact).size
    if settings.strength is None:
        return float(bool(settings.edit))
    if size is None:
        raise ShearError(
            f"{settings.edit} at a strength needs an edit_size that this artifact lacks: "
            "run `shear build` again, or use a method with no strength"
        )
    return settings.strength / size


def check_tokenizer(settings: Settings, artifact: Artifact | None, tokenizer: Any) -> None:
    """Refuses a model that does not think, if the method needs one, before its weights load."""
    for piece in settings.pieces("rewrite"):
        if "thinking" in piece.roles:
            thinking_end(tokenizer, artifact.info.think_end if artifact else THINK_END, piece.name)


class Method:
    def __init__(self, settings: Settings, artifact: Artifact | None, codec: Codec) -> None:
        self._settings, self._artifact, self._codec = settings, artifact, codec
        self.tap: Editor | None = None
        if artifact:
            edit, info = make_edit(settings, artifact), artifact.info
            kind = TokenEditor if edit.signal == "token" else Editor
            rule, scale = StepRule(codec.texts, codec.think_end, info.anchor), edit_scale(settings, artifact)
            self.tap = kind(info.layer, artifact.probe, edit.direction, edit.taus, rule, edit.control, scale)
        self._effect = self._digest_effect()  # also refuses a piece that does not suit the model

    def procedure(self, question: Question) -> Procedure:
        asked, kind = self._rewritten(question), self._settings.vote
        procedure = PROCEDURES[kind](asked, self._settings) if kind else single(asked)
        return _with_opening(procedure, asked.opening) if asked.opening else procedure

    def key(self, question: Question) -> str:
        """Equal for two questions that this method answers alike."""
        if not (question.sampling.temperature or self._settings.vote):
            question = replace(question, seed=(0, 0))
        return self._rewritten(question).key

    def check_scoring(self) -> None:
        """Refuses a method that has no meaning for a given continuation."""
        if isinstance(self.tap, TokenEditor) or self._settings.pieces("rewrite"):
            raise ShearError(f"method={self._settings.method} can generate, but cannot give a loglikelihood")

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = {
            "settings": self._settings.resolved() | {"think_end": self._codec.think_end}
        }
        if artifact := self._artifact:
            fields = artifact.info.model_dump(include={"model", "layer", "anchor", "tau_low", "tau_high"})
            described["artifact"] = fields | {"sha256": artifact.sha256}
            described["alpha_scale"] = edit_scale(self._settings, artifact)
        return described | ({"pieces_sha256": self._effect} if self._effect else {})

    def _rewritten(self, question: Question) -> Question:
        for piece in self._settings.pieces("rewrite"):
            question = piece.apply(question)
        return replace(question, confidences=isinstance(self.tap, TokenEditor))

    def _digest_effect(self) -> str | None:
        """What the pieces do, beyond SHEAR and the votes: a user's piece may change under one name."""
        effects: list[Any] = []
        if self._artifact and self._settings.edit not in (None, "shear", "shear_scaled"):
            edit = make_edit(self._settings, self._artifact)
            effects += [edit.direction.tolist(), edit.control, edit.taus, edit.signal]
        if self._settings.pieces("rewrite"):
            prompt = self._codec.tokenizer.encode("?", add_special_tokens=False)
            asked = self._rewritten(Question(self._codec, "?", prompt, budget=1, context=2**30))
            effects += [asked.key, asked.ban and asked.ban.tokens]
        return digest(effects) if effects else None


def _with_opening(procedure: Procedure, opening: str) -> Procedure:
    """The task never saw the opening in its prompt, so it gets it as the start of the response."""

    def opened(record: Record) -> Record:
        steps = [step | {"offset": step["offset"] + len(opening)} for step in record.steps]
        if poll := record.vote:
            poll = replace(poll, first=opened(poll.first), cuts=[cut + len(opening) for cut in poll.cuts])
        return replace(record, text=opening + record.text, steps=steps, vote=poll)

    return opened((yield from procedure))
