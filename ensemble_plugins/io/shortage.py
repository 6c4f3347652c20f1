"""Recognising that memory ran out, which torch reports as a plain RuntimeError on a CPU."""

_WORDS = "out of memory", "can't allocate memory", "not enough memory"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in _WORDS)
