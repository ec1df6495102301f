"""Sizes the buckets in which ZeRO reduces gradients, for the engine and for the estimate of its memory."""

# A bucket of this many elements already saturates a link, and a larger one only takes more memory.
_LARGEST = 2**26


def bucket_elements(layer_elements: int) -> int:
    """A bucket holds one layer. DeepSpeed's default is larger than a small model, and so would overlap with nothing."""
    return min(layer_elements, _LARGEST)
