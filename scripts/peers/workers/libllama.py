"""llama.cpp's logits, from its library: the server gives only the likeliest tokens, and slowly."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from typing import Any

import numpy as np

from peers.workers.protocol import serve


class _Defaults(ctypes.Structure):
    """Room for a struct of parameters that is passed on unread, since its layout changes between releases."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (("num_tokens", c_int32), ("inputs", c_void_p * 5), ("wants_logits", POINTER(c_int8)))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_init": (None,),
    "model_default_params": (_Defaults,),
    "context_default_params": (_Defaults,),
    "model_load_from_file": (c_void_p, c_char_p, _Defaults),
    "init_from_model": (c_void_p, c_void_p, _Defaults),
    "set_n_threads": (None, c_void_p, c_int32, c_int32),
    "model_get_vocab": (c_void_p, c_void_p),
    "vocab_n_tokens": (c_int32, c_void_p),
    "get_memory": (c_void_p, c_void_p),
    "memory_clear": (None, c_void_p, c_bool),
    "batch_get_one": (_Batch, POINTER(c_int32), c_int32),
    "decode": (c_int32, c_void_p, _Batch),
    "get_logits": (POINTER(c_float), c_void_p),
}


class Library:
    version = None

    def __init__(self, library: str, model: str, threads: int) -> None:
        lib = self._lib = ctypes.CDLL(library)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(lib, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
        lib.llama_backend_init()
        weights = lib.llama_model_load_from_file(model.encode(), lib.llama_model_default_params())
        self._context = weights and lib.llama_init_from_model(weights, lib.llama_context_default_params())
        if not self._context:
            raise ValueError(f"llama.cpp could not load {model}")
        lib.llama_set_n_threads(self._context, threads, threads)
        self._vocab_size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))

    def score(self, tokens: list[int], count: int, path: str) -> None:
        lib, ids = self._lib, (c_int32 * len(tokens))(*tokens)
        lib.llama_memory_clear(lib.llama_get_memory(self._context), True)
        batch = lib.llama_batch_get_one(ids, len(tokens))
        batch.wants_logits = (c_int8 * len(tokens))(*[0] * (len(tokens) - count), *[1] * count)
        if code := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        np.save(path, np.ctypeslib.as_array(lib.llama_get_logits(self._context), (count, self._vocab_size)))


if __name__ == "__main__":
    serve(Library)
