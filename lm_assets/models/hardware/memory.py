"""Tells running out of memory from other errors, on any device."""

import torch


def out_of_memory(error: BaseException) -> bool:
    by_message = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
    return by_message or isinstance(error, torch.OutOfMemoryError | MemoryError)
