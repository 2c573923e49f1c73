"""A task's generation settings: the YAML's, with the user's `--gen_kwargs` and `--metadata` on top."""

from typing import Any

from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS

from shear_lmeval.errors import ShearError

BUDGET_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
HOW_TO_SAMPLE = "--gen_kwargs do_sample=true,temperature=0.7,top_p=0.95"


def count(name: str, value: Any) -> int:
    """The command line may deliver a whole number as an int, a float or a string."""
    digits = str(value).strip().removesuffix(".0")
    if not digits.isdecimal() or int(digits) < 1:
        raise ShearError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(digits)


def budget(settings: dict[str, Any]) -> int:
    return next((int(settings[name]) for name in BUDGET_NAMES if name in settings), DEFAULT_MAX_GEN_TOKS)


def samples(settings: dict[str, Any]) -> bool:
    """Whether the harness's models will sample under these settings."""
    return settings.get("do_sample") is not False and float(settings.get("temperature", 0)) > 0


def overridden(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merge so that what the user gave takes effect.

    In a plain update, the default `do_sample: false` would cancel their temperature, and the default
    `max_gen_toks` would beat their `max_new_tokens`.
    """
    settings = defaults | {key: value for key, value in given.items() if key not in BUDGET_NAMES}
    budgets = {count(name, given[name]) for name in BUDGET_NAMES if name in given}
    if len(budgets) > 1:
        raise ShearError(f"--gen_kwargs gives different token budgets, {sorted(budgets)}. Give one.")
    if budgets:
        settings["max_gen_toks"] = budgets.pop()

    temperature = settings.get("temperature", 0)
    if not isinstance(temperature, int | float) or not temperature >= 0:
        raise ShearError(f"temperature must be a number, 0 or more, not {temperature!r}.")
    do_sample = given.get("do_sample", temperature > 0)
    if do_sample != (temperature > 0):
        if do_sample or "temperature" in given:
            raise ShearError(
                f"do_sample={do_sample} contradicts temperature={temperature}. "
                f"Give neither for greedy decoding, or sample with {HOW_TO_SAMPLE}."
            )
        temperature = 0
    # An explicit do_sample also keeps --use_cache from replaying one sample for every repeat.
    return settings | {"do_sample": bool(do_sample), "temperature": float(temperature)}
