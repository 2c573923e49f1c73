"""Reduce the many ways to typeset an answer to one."""

import re
import unicodedata
from collections.abc import Callable

from .latex import unwrap

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑", "-")
    | dict.fromkeys("×·⋅∙∗", r"\cdot ")
    | dict.fromkeys("÷⁄∕", "/")
    | dict.fromkeys("°º˚", r"^\circ ")
    | dict.fromkeys("\u200b\u200c\u200d\ufeff€£¥₹", "")
    | {"~": " ", "、": ",", "。": ".", "ℝ": r"\mathbb{R}", "∛": "√[3]", "∜": "√[4]"}
    | {"℃": r"^\circ C", "℉": r"^\circ F", "⟨": "(", "⟩": ")"}
    | {
        symbol: f"\\{name} "
        for symbol, name in zip(
            "π∞±∓≤⩽≥⩾≠≈∪∩∈∅∖⌊⌋⌈⌉∠αβγθλμφω",
            re.findall(
                r"\w+",
                "pi infty pm mp le le ge ge ne approx cup cap in emptyset setminus lfloor rfloor "
                "lceil rceil angle alpha beta gamma theta lambda mu phi omega",
            ),
            strict=True,
        )
    }
)
_SCRIPTS = [
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", "^{%s}"),
    (r"[₀-₉ₙ]+", "_{%s}"),
    (r"[¼-¾⅐-⅞]", " %s"),
]
_STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|mathit|underline|emph|(?:text)?color\{\w+\})\s*\{")
_BARE_ARGUMENT = r" ?(\\[a-zA-Z]++(?!\{)|[\da-zA-Z])"

# Applied in order. Whitespace is already single spaces.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, spacing and sizing.
    (r"\\\\(?:\[\w+\])?", "\1"),  # hides row breaks from the rules that follow
    (r"(?<=\d)(?:,\\! ?|\{,\}|(?:\\,|\\ | )(?!\d+/))(?=\d{3}(?!\d))", ""),
    (r"(?<=\d), (?=0\d\d(?!\d))", ","),
    (r"\{,\}", ","),
    (r"\\text\{([^{}$\\]*)(?:\$|\\\()([^$]+?)(?:\$|\\\))([^{}$\\]*)\}", r"\\text{\1} \2 \\text{\3}"),
    (r"\\?\$|\\[()\[\]!]|^\*\*|\*\*(?=\.?$)|\\(?:left|right)\.", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|(?:display|text)style|limits|bf|rm)(?![a-zA-Z])", ""),
    (r"\\(?:[lL]arge|LARGE|[hH]uge|small|normalsize)(?![a-zA-Z])", ""),
    (r"\\[,;: ]|\\q?quad|\\(?:hspace|[hv]?phantom) ?(?:\{[^{}]*\}|-)", " "),
    # Synonyms.
    (r"\\(?:[dtcs]|nice)(frac|binom)", r"\\\1"),
    (r"\\([lgn]e)q(?:slant)?(?![a-z])", r"\\\1 "),
    (r"([<>])=", lambda m: r"\le " if m[1] == "<" else r"\ge "),
    (r"\\([lg])t(?![a-z])", lambda m: "<" if m[1] == "l" else ">"),
    (r"\\times|\\ast", r"\\cdot "),
    (r"\*\*", "^"),
    (r"\\div", "/"),
    (r"\+/-", r"\\pm "),
    (r"\\%", "%"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\[lr]?vert", "|"),
    (r"\\backslash", r"\\setminus"),
    (r"\\varnothing|\\emptyset", r"\\{\\}"),
    (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\(?:text)?degree|(?<=\d)\^(?:o|\{o\})", r"^\\circ "),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    # Words keep one wrapper; numbers, constants and conjunctions lose theirs.
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal|up)?|mbox|math(?:rm|sf|tt)|operatorname) ?\{", r"\\text{"),
    (r"\\text\{\\text\{([^{}]*)\}\}", r"\\text{\1}"),
    (rf"\\text\{{((?:[^a-zA-Z{{}}]|\b(?:or|and)\b)*| ?(?:[ei]|pi|{FUNCTIONS}) ?)\}}", r" \1 "),
    (r"\\text\{( ?[a-zA-Z] ?[=<>][^{}]*)\}", r"\1"),
    (r"\\text\{([^{}^]*)\^(?:(\d)|\{(-?\d)\}) ?\}", r"\\text{\1}^{\2\3}"),
    (r"\\text\{ ?([-+]?\.?\d[\d.,/:]*) ?([^{}]*)\}", r"\1 \\text{\2}"),
    (r"\\text\{ ?\}", ""),
    (r"(^|[,;]) *\\text\{ ?(?![Ii]f |[Ww]hen |[Nn]o)[A-Za-z][a-z ]+(?::| is| are) ?\}(?= ?\S)", r"\1"),
    # Plain-text mathematics, and arguments without braces.
    (rf"(?<![a-zA-Z\\])(sqrt|pi|{FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![a-zA-Z\\])inf(?:inity)?(?![a-zA-Z])", r"\\infty"),
    (r"√(\[\d\])? ?(\d+(?:\.\d+)?)", r"\\sqrt\1{\2}"),
    (r"√", r"\\sqrt "),
    (r"\\sqrt ?(\[\d\])? ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt\1{\2}"),
    (r"\\sqrt ?(\[\d\])? ?(\d+|[a-zA-Z])", r"\\sqrt\1{\2}"),
    (rf"\\frac{_BARE_ARGUMENT}", r"\\frac{\1}"),
    (rf"\\frac ?(\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}){_BARE_ARGUMENT}", r"\\frac\1{\2}"),
    (r"\^ ?(-?\d+)", r"^{\1}"),
    (r"([\^_]) ?(\d+|[a-zA-Z])", r"\1{\2}"),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]\d\d+|-\d(?=$)|\d+)\b", r"\1\\cdot 10^{\2}"),
    (r"(?<![a-zA-Z])C_(\{[^{}]+\})\^(\{[^{}]+\})", r"\\binom\1\2"),
    (r"^ ?0(?=\d:\d\d)", ""),
    (r"(?<=\d)\^\{(?:\\text\{)?(?:st|nd|rd|th)\}\}?|(?<=\d)(?:st|nd|rd|th)\b", ""),
    (r"^ ?\\text\{ ?(?:USD|EUR|Rs\.?) ?\}", ""),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"\\overline\{(\w+)\}(?=_)", r"\1"),
    (r"\+ ?\\infty", r"\\infty"),
    ("\1", r" \\\\ "),
    (r" +", " "),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


def normalize(text: str) -> str:
    """The same answer in a small dialect of LaTeX, with no delimiters, styling or unicode symbols."""
    if not text.isascii():
        for pattern, template in _SCRIPTS:
            text = re.sub(pattern, template % r"\g<0>", text)
        # The second pass catches what decomposition makes, such as the slash of ½.
        text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    text = unwrap(" ".join(text.replace("~", " ").split()), _STYLE)
    for rule, replacement in _REWRITES:
        text = rule.sub(replacement, text)
    return re.sub(r"(?<!\.)[.,;]$", "", text.strip()).strip()


def words(text: str) -> str:
    r"""`text` without its `\text` wrappers."""
    return re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).strip()


def squeeze(text: str) -> str:
    """`text` without the spaces that mean nothing, for comparing spellings."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
