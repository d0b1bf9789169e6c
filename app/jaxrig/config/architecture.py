"""What decides the built-in model's numbers, and so what a checkpoint belongs to."""

from dataclasses import dataclass

from jaxrig.config.bounds import at_least
from jaxrig.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3.1's stretch of the slow rotations. The names are those of its config.json."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        at_least(1, "model.rope_scaling", self, "factor", "original_max_position_embeddings")
        if not 0 < self.low_freq_factor < self.high_freq_factor:
            raise UsageError(
                "model.rope_scaling has its frequency factors in the wrong order",
                remedy="give 0 < low_freq_factor < high_freq_factor",
            )


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rope_theta: float
    head_dim: int | None = None
    tied: bool = False
    norm_epsilon: float = 1e-5
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        sizes = ("vocab", "width", "layers", "heads", "kv_heads", "mlp_width", "head_dim", "window")
        at_least(1, "model", self, *sizes, "rope_theta")
        at_least(0, "model", self, "norm_epsilon")
        if self.head_dim is not None and self.head_dim % 2:
            raise UsageError(
                f"model.head_dim={self.head_dim} is odd", remedy="RoPE turns pairs: make it even"
            )
        heads_divide_width = self.head_dim is not None or self.width % (2 * self.heads) == 0
        if not heads_divide_width or self.heads % self.kv_heads:
            raise UsageError(
                f"model.width={self.width}, model.heads={self.heads} and "
                f"model.kv_heads={self.kv_heads} do not fit together",
                remedy="make width a multiple of 2 x heads, and heads a multiple of kv_heads",
            )

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_width

    def keys_per_query(self, seq_len: int) -> float:
        """On average. Causal attention is half a square, and a window cuts a corner off that."""
        window = min(self.window or seq_len, seq_len)
        return window - window**2 / (2 * seq_len)
