"""Text on its way in and out: prompt files, conversations, tokenizers, images, grammars and reply parsers."""
