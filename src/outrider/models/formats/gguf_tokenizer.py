"""From a GGUF file's vocabulary to the tokenizer files of the model that it was converted from.

The file does not hold the rule that splits text before merging, only a name for it. An unknown name is never guessed,
since a wrong split gives valid ids that the model was not trained on.
"""

import json
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# The letters that have case, but for those of the Greek, Georgian and other blocks that DeepSeek's own list leaves out.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{2D00}-\x{2D2D}\x{A790}-\x{AB6F}\x{16E40}-\x{1DFFF}]]"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Each name's patterns, which split the text in turn.
_SPLITS = {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2 mpt olmo": [_GPT2],
        "starcoder refact command-r smollm": [r"\p{N}", _GPT2],
        "llama-bpe llama3 llama-v3 lfm2 dbrx smaug-bpe glm4": [_words(r"\p{N}{1,3}")],
        "qwen2 deepseek-r1-qwen": [_words(r"\p{N}")],
        "qwen35": [_words(r"\p{N}", r"\p{L}\p{M}")],
        "gpt-4o llama4": [_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")],
        "tekken": [_cased_words(r"\p{N}", "")],
        "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
        "deepseek-llm": [
            r"[\r\n]",
            rf"\s?{_CASED}+",
            _MARKS,
            r"\s+$",
            _CJK,
            r"\p{N}+",
        ],
        "deepseek-v3": [
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|"
            rf"[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        ],
    }.items()
    for name in names.split()
}
_WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "llama-v3", "lfm2", "glm4", "tekken", "gpt-4o", "llama4")
_ADD_BOS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken")  # unless the file says
_COMPOSED = ("qwen2", "deepseek-r1-qwen", "qwen35", "mpt", "olmo", "command-r")  # text is brought to NFC first

# A file names one or two tokens that end an answer, where the model's generation_config.json often lists more.
_ENDS = """<|im_end|> <|eot_id|> <|eom_id|> <|end_of_text|> <|endoftext|> <end_of_turn> <turn|> <|tool_response> <eos>
    <|end|> <|return|> <|call|>"""
_SPECIAL_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def stop_token_ids(settings: dict[str, Any]) -> list[int]:
    tokens = settings.get("tokenizer.ggml.tokens", [])
    names = set(_ENDS.split()) - ({"<|end|>"} if "<|return|>" in tokens else set())  # which ends GPT-OSS's reasoning
    stated = [settings.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    named = [index for index, token in enumerate(tokens) if token in names]
    return [index for index in dict.fromkeys([*stated, *named]) if isinstance(index, int) and 0 <= index < len(tokens)]


def why_unusable(settings: dict[str, Any]) -> str | None:
    """The end of a sentence about the file, if its tokenizer cannot be rebuilt."""
    kind, split = settings.get("tokenizer.ggml.model"), settings.get("tokenizer.ggml.pre")
    if kind not in ("gpt2", "llama", "gemma4") or not settings.get("tokenizer.ggml.tokens"):
        return (
            "has no tokenizer"
            if kind in (None, "none", "no_vocab")
            else f"has a tokenizer of the unknown kind {kind!r:.60}"
        )
    if kind == "gpt2" and str(split) not in _SPLITS:
        return (
            "does not name its pre-tokenizer"
            if split in (None, "default")
            else f"has the unknown pre-tokenizer {split!r:.60}"
        )
    return None


def tokenizer_files(settings: dict[str, Any]) -> dict[str, str]:
    """The text of each file, by its path in a model's folder."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    tokens = own["tokens"]
    ends, stated = _ENDS.split(), own.get("token_type", [_NORMAL] * len(tokens))  # Some files give ends no type.
    kinds = [
        _CONTROL if kind == _NORMAL and token in ends else kind for token, kind in zip(tokens, stated, strict=True)
    ]
    special = {
        name: tokens[own[f"{key}_token_id"]]
        for name, key in _SPECIAL_KEYS.items()
        if own.get(f"{key}_token_id", -1) in range(len(tokens))
    }
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
    tokenizer = (
        _byte_level(own, vocabulary)
        if own["model"] == "gpt2"
        else _sentence_piece(own, vocabulary, special.get("unk_token"))
    )
    added = [
        (token, kind) for token, kind in zip(tokens, kinds, strict=True) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    # Phi's marks take the whitespace after them, which its template relies on and the file does not say.
    strips = {token for token, _ in added if own.get("general.architecture") == "phi3"} - {
        "<unk>",
        "<s>",
        "<|endoftext|>",
    }
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False, rstrip=token in strips)
            for token, kind in added
        ]
    )
    if own.get("add_bos_token", own["model"] != "gpt2" or own.get("pre") in _ADD_BOS) and "bos_token" in special:
        start = {"id": "BOS", "ids": [own["bos_token_id"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[start])
    config = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False, **special}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    for key, path in (("", "chat_template.jinja"), (".tool_use", "additional_chat_templates/tool_use.jinja")):
        if template := settings.get(f"tokenizer.chat_template{key}"):
            files[path] = template
    return files


def _merges(own: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = ((merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in own["merges"])
    return [
        (left, right)
        for left, right in pairs
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    name = own["pre"]
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(own, vocabulary), ignore_merges=name in _WHOLE_WORDS_FIRST))
    if name in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(own: dict[str, Any], vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    """SentencePiece joins the two neighbours whose joined piece scores highest, which a list of merges can say too."""
    if "merges" in own:
        merges = _merges(own, vocabulary)
    else:
        best_first = sorted(vocabulary, key=lambda token: (-own["scores"][vocabulary[token]], vocabulary[token]))
        cuts = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
        merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = own.get("add_space_prefix", own["model"] == "llama")
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * adds_space, normalizers.Replace(" ", "▁")]
    )
    stages = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        *[decoders.Strip(" ", 1, 0)] * adds_space,
    ]
    tokenizer.decoder = decoders.Sequence(stages)
    return tokenizer
