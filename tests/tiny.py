"""Tiny random models of real architectures, and artifacts to go with them."""

import torch
import transformers as tf
from lm_eval.api.instance import Instance

from shear_lmeval.editing.artifact import Artifact, Info
from shear_lmeval.editing.control import Control, make_probe
from shear_lmeval.editing.editor import Editor
from shear_lmeval.editing.steps import StepRule, Trail

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, LAYERS = 32, 3
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.25,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 70}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXTRAS = {
    "gemma": {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0},
    "gemma3_text": GEMMA3,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 9},
    "phi3": {"sliding_window": 100},
    "qwen2": {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}

# A vocabulary with both spellings of the delimiter, and the think-end marker whole and in pieces.
TEXTS = [
    "",
    "",
    "",
    *"abcdefghij",
    " k",
    " ",
    "\n",
    "\n",
    "\n",
    ".\n\n",
    "\n\n",
    "</",
    "</",
    ">",
    ">",
    "</think>",
    "é",
]
# What a model with SmolLM2's tokenizer may write.
WORDS = [" So", " Wait", " is", "7", "3", ".", "\n", "\n\n"]


def config(name, vocabulary=None, **changes):
    fields = SHAPE | {"vocab_size": vocabulary or len(TEXTS)}
    if name == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        images = {"image_size": 28, "patch_size": 14}
        return tf.Gemma3Config(
            text_config=fields | GEMMA3, vision_config=vision | images, mm_tokens_per_image=4
        )
    return tf.AutoConfig.for_model(name, **fields | EXTRAS.get(name, {}) | changes)


def model(name="llama", vocabulary=None, seed=0, **changes):
    """Eager attention, since transformers' default leaves out Gemma 2's soft cap."""
    torch.manual_seed(seed)
    settings = config(name, vocabulary, **changes)
    made = tf.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    # Blind the head to the mean hidden state, or a random model would write the same few tokens for ever.
    with torch.no_grad():
        states = made(torch.randint(3, len(TEXTS), (8, 60)), output_hidden_states=True).hidden_states[-1]
        mean = torch.nn.functional.normalize(states.mean((0, 1)), dim=0)
        head = made.get_output_embeddings()
        rows = torch.randn_like(head.weight)
        head.weight = torch.nn.Parameter(
            torch.nn.functional.normalize(rows - (rows @ mean)[:, None] * mean) * 1.5
        )
    return made.to(DEVICE)


def ids(tokens):
    return torch.tensor([tokens], device=DEVICE)


def talker(tokenizer, words, name="llama", seed=0):
    """A model for a real tokenizer that writes only `words`, each one token, in an order of its own."""
    made = model(name, len(tokenizer), seed)
    (tokens,) = zip(*(tokenizer.encode(word, add_special_tokens=False) for word in words), strict=True)
    with torch.no_grad():
        head = made.get_output_embeddings().weight
        kept = head[list(tokens)] * 12
        head.zero_()[list(tokens)] = kept
    return made


def artifact(name="tiny", width=WIDTH, layer=1, anchor="first_token", **fields):
    """Its probe spreads over both thresholds."""
    torch.manual_seed(1)
    probe = make_probe(width).requires_grad_(False)
    probe[5].weight *= 12
    probe[5].bias -= probe(torch.randn(500, width) * 5).median()
    info = {"format": 1, "model": name, "layer": layer, "anchor": anchor, "tau_low": 0.45, "tau_high": 0.55}
    return Artifact(Info(**info | fields), torch.nn.functional.normalize(torch.randn(width), dim=0), probe)


def editor(artifact, think_end="<never>", **constants):
    info, control = artifact.info, Control(**constants)
    rule, taus = StepRule(TEXTS, think_end, info.anchor), (info.tau_low, info.tau_high)
    return Editor(info.layer, artifact.probe, artifact.direction, taus, rule, control)


def anchors(rule, response):
    trail = Trail()
    trail.extend(rule, response)
    return [step.token for step in trail.steps]


def prompts(count, longest=150, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest, (count,), generator=generator).tolist()
    return [torch.randint(3, len(TEXTS), (n,), generator=generator).tolist() for n in lengths]


TEXT_PROMPTS = ["Question: What is 2 + 2?\nAnswer:", "Question: What is 12 times 12?\n\nThink.", "Hello"]


def asks(texts=TEXT_PROMPTS, repeats=1, **settings):
    """Requests as the harness passes them: the same object once for each repeat."""
    settings = {"until": [], "max_gen_toks": 40} | settings
    made = [
        Instance("generate_until", {}, (t, settings), 0, ("task", i, repeats)) for i, t in enumerate(texts)
    ]
    return [request for request in made for _ in range(repeats)]
