"""A tiny SentencePiece tokenizer with byte fallback."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, processors

PLAIN_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


def write_sentencepiece(folder, **config):
    """A Llama-2-style tokenizer, whose file asks for truncation and padding."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abehilot", "\ufffd", "▁h", "▁hi", "▁a", "▁▁"]
    merges = [("▁", "h"), ("▁h", "i"), ("▁", "a"), ("▁", "▁")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | {"chat_template": PLAIN_TEMPLATE} | config))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder
