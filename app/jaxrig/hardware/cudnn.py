"""Which attentions cuDNN's kernel can train. Needs no JAX.

A compile does not ask cuDNN, and JAX's own check lets heads of up to 256 through on every GPU from
Hopper on. The backward pass takes less than that, and says so only when it runs.
"""

from jaxrig.hardware.inventory import GENERATIONS

Capability = tuple[int, int]

WIDTH_MULTIPLE = 8
LENGTH_MULTIPLE = 2  # JAX refuses the backward pass at an odd length
LARGEST_BATCH = 65_535  # more examples or heads compile, and fail when they run
TILE = 128  # of queries or keys
HOPPER = (9, 0)
_AMPERE = (8, 0)
_WORKSTATION_BLACKWELL = (12, 0)
_WIDEST_EVERYWHERE = 128
# The wider heads that it takes, by the major version of the compute capability. cuDNN 9.23 takes
# 256 and refuses 192 on a B200 (10.0), and refuses 256 on an RTX 5090 (12.0).
_WIDER_HEADS = {9: range(136, 257, WIDTH_MULTIPLE), 10: range(256, 257)}


def assumed_capability(generation: str) -> Capability:
    """For a `gpu=` option where the card is not known: that of its GPUs which takes least."""
    if generation == "blackwell" or generation not in GENERATIONS:
        return _WORKSTATION_BLACKWELL
    return GENERATIONS[generation].first_capability or (0, 0)


def has_attention(capability: Capability) -> bool:
    return capability >= _AMPERE


def takes_heads(capability: Capability, width: int) -> bool:
    if not has_attention(capability) or width % WIDTH_MULTIPLE:
        return False
    return width <= _WIDEST_EVERYWHERE or width in _WIDER_HEADS.get(capability[0], ())


def widest_head(capability: Capability, below: int) -> int:
    """The widest that it takes of the heads that are narrower than `below`."""
    wider = [width for width in _WIDER_HEADS.get(capability[0], ()) if width < below]
    return max(wider, default=_WIDEST_EVERYWHERE)


def masked_length(length: int) -> int:
    """What to pad to where there is a mask or a bias. NaN gradients are reported for a length that
    ends in half a tile (pytorch#196678)."""
    return length + TILE // 2 if length % TILE == TILE // 2 else length


def obstacle(capability: Capability, head_width: int, queries: int, keys: int) -> str | None:
    """It completes "cuDNN's attention does not work with ...". None: it works, in 16 bits."""
    if not has_attention(capability):
        return "a GPU older than Ampere"
    if not takes_heads(capability, head_width):
        return f"heads of width {head_width}"
    for length in (queries, keys):
        if length % LENGTH_MULTIPLE:
            return f"the odd length {length}"
    return None
