"""The GPT. One definition covers GPT-2, the Llama family, Phi and Gemma, chosen by config. It imports only torch."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Layer(NamedTuple):
    """What an attention function needs to know of the block that calls it."""

    number: int = 0
    window: int | None = None
    dropout: float = 0.0


# (queries, keys, values, layer) -> mixed values. Each is (B, T, heads, head_size); k and v may have fewer heads.
# It is an argument of the model, so packed batches, a KV cache and fast kernels all use the same blocks.
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]
Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, for rotary positions


@dataclass
class GPTConfig:
    """The defaults are GPT-2 124M. A size of 0 is derived from the others."""

    block_size: int = 1024
    vocab_size: int = 50257
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_kv_head: int = 0
    head_size: int = 0
    n_hidden: int = 0
    dropout: float = 0.0
    attention_dropout: float = 0.0
    bias: bool = True  # in every linear layer of the blocks, and in LayerNorm
    qkv_bias: bool = False  # in the query, key and value projection, even without `bias`
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    qk_norm: bool = False
    post_norms: bool = False  # each branch's output is normalised too
    activation: Literal["gelu_tanh", "gelu", "swiglu", "geglu"] = "gelu_tanh"
    tied_head: bool = True
    scaled_embedding: bool = False  # by the root of n_embd
    rope_theta: float | None = None  # None: learned positions
    rope_slowdowns: tuple[float, ...] = ()  # divide the frequencies, one a pair; pairs beyond these do not rotate
    rope_gain: float = 1.0  # multiplies what is rotated
    short_context: int | None = None  # LongRoPE: a sequence that is longer takes the slowdowns below
    long_rope_slowdowns: tuple[float, ...] = ()
    no_rope_layers: tuple[int, ...] = ()  # the blocks that do not rotate
    window: int | None = None  # sliding attention: a token sees this many positions, its own among them
    window_layers: tuple[int, ...] = ()  # the blocks that have the window
    window_rope_theta: float | None = None  # if those rotate by a theta of their own, with no slowdown
    architecture: str = "gpt2"  # transformers' name for it, which gives the tensors' names in files

    def __post_init__(self) -> None:
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.n_hidden = self.n_hidden or 4 * self.n_embd
        self.rope_slowdowns = self.rope_slowdowns or (1.0,) * (self.head_size // 2)


def can_see(query_position: Tensor, key_position: Tensor, window: int | None) -> Tensor:
    """The mask rule within one example: a token sees itself and the past, as far back as the window."""
    is_past = key_position <= query_position
    return is_past & (key_position > query_position - window) if window else is_past


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """torch's attention on (B, T, heads, head_size). It is causal if there is no mask."""
    if (group := q.size(2) // k.size(2)) > 1:  # not enable_gqa, which only some of SDPA's backends have
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None).transpose(1, 2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
    mask = None
    if layer.window and layer.window < q.size(1):
        positions = torch.arange(q.size(1), device=q.device)
        mask = can_see(positions[:, None], positions, layer.window)
    return sdpa(q, k, v, mask, layer.dropout)


@cache  # so that a step copies nothing from the host
def rotary_frequencies(theta: float, slowdowns: tuple[float, ...], device: torch.device) -> Tensor:
    exponents = torch.arange(len(slowdowns), dtype=torch.float32) / len(slowdowns)
    return (1.0 / torch.pow(theta, exponents) / torch.tensor(slowdowns)).to(device)


class Rotate(nn.Module):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # (B, T, heads, head_size), (B, T, 1, pairs)
        pairs = cos.size(-1)
        a, b, unrotated = x.split([pairs, pairs, x.size(-1) - 2 * pairs], dim=-1)
        cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, in float32."""

    def __init__(self, config: GPTConfig, width: int) -> None:
        super().__init__()
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if self.kind == "layer" and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.float(), None if self.bias is None else self.bias.float()  # FSDP lowers them
        if self.kind == "layer":
            return F.layer_norm(x.float(), weight.shape, weight, bias, self.eps)
        return F.rms_norm(x.float(), weight.shape, weight, self.eps)


class Activation(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind = config.activation

    def forward(self, x: Tensor) -> Tensor:
        if self.kind in ("swiglu", "geglu"):
            gate, up = x.chunk(2, dim=-1)
            return (F.silu(gate) if self.kind == "swiglu" else F.gelu(gate, approximate="tanh")) * up
        return F.gelu(x, approximate="tanh" if self.kind == "gelu_tanh" else "none")


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, number: int) -> None:
        super().__init__()
        self.number, self.head_size, self.dropout = number, config.head_size, config.attention_dropout
        self.window = config.window if number in config.window_layers else None
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.c_attn = nn.Linear(config.n_embd, sum(self.heads) * config.head_size, config.bias or config.qkv_bias)
        self.c_proj = nn.Linear(config.n_head * config.head_size, config.n_embd, config.bias)
        self.q_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.k_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.rotate = None if number in config.no_rope_layers else Rotate()

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(-1, (-1, self.head_size)).split(self.heads, dim=2)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if rotation and self.rotate:
            q, k = self.rotate(q, *rotation), self.rotate(k, *rotation)
        layer = Layer(self.number, self.window, self.dropout if self.training else 0.0)
        return self.c_proj(attend(q, k, v, layer).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        halves = 2 if config.activation in ("swiglu", "geglu") else 1  # gate and up are one matrix
        self.c_fc = nn.Linear(config.n_embd, halves * config.n_hidden, config.bias)
        self.activation = Activation(config)
        self.c_proj = nn.Linear(config.n_hidden, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, number: int) -> None:
        super().__init__()
        self.ln_1 = Norm(config, config.n_embd)
        self.attn = SelfAttention(config, number)
        self.ln_2 = Norm(config, config.n_embd)
        self.mlp = MLP(config)
        self.post_ln_1 = Norm(config, config.n_embd) if config.post_norms else nn.Identity()
        self.post_ln_2 = Norm(config, config.n_embd) if config.post_norms else nn.Identity()
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        x = x + self.drop(self.post_ln_1(self.attn(self.ln_1(x), rotation, attend)))
        x = x + self.drop(self.post_ln_2(self.mlp(self.ln_2(x))))
        return x


def embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)  # skips torch's own random start


class Transformer(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.wte = embedding(config.vocab_size, config.n_embd)
        self.wpe = None if config.rope_theta else embedding(config.block_size, config.n_embd)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, number) for number in range(config.n_layer))
        self.ln_f = Norm(config, config.n_embd)


def initial_weight(config: GPTConfig, name: str, shape: torch.Size, generator: torch.Generator | None = None) -> Tensor:
    """GPT-2's random start. Projections into the residual stream shrink with depth."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    std = 0.02 / math.sqrt(2 * config.n_layer) if "c_proj" in name else 0.02
    return torch.randn(shape, generator=generator) * std


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_every = 0  # gradient checkpointing on every Nth block; 0 is off
        self.transformer = Transformer(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tied_head:
            self.lm_head.weight = self.transformer.wte.weight
        for name, parameter in self.named_parameters():
            if not parameter.is_meta:  # a model that is about to be loaded is built on the meta device
                parameter.data = initial_weight(config, name, parameter.shape)

    def embed(self, idx: Tensor, positions: Tensor) -> Tensor:
        x = self.transformer.wte(idx).float()  # the residual stream is float32 at any precision
        if self.config.scaled_embedding:
            x = x * math.sqrt(self.config.n_embd)
        if self.transformer.wpe:
            x = x + self.transformer.wpe(positions)
        return self.transformer.drop(x)

    def rotation(self, positions: Tensor, windowed: bool = False) -> Rotation:
        config, device = self.config, positions.device
        if not config.rope_theta:
            return None
        frequencies = rotary_frequencies(config.rope_theta, config.rope_slowdowns, device)
        if windowed and config.window_rope_theta:
            frequencies = rotary_frequencies(config.window_rope_theta, (1.0,) * len(frequencies), device)
        if config.short_context:
            is_long = positions.amax(dim=1)[:, None, None, None] >= config.short_context
            slower = rotary_frequencies(config.rope_theta, config.long_rope_slowdowns, device)
            frequencies = torch.where(is_long, slower, frequencies)
        angles = positions[:, :, None, None] * frequencies
        return config.rope_gain * angles.cos(), config.rope_gain * angles.sin()

    def run_blocks(self, blocks: Iterable[nn.Module], x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        usual = self.rotation(positions)
        windowed = self.rotation(positions, windowed=True) if self.config.window_rope_theta else usual
        for number, block in enumerate(blocks):
            rotation = windowed if block.get_submodule("attn").window else usual
            if self.training and self.checkpoint_every and number % self.checkpoint_every == 0:
                x = checkpoint(block, x, rotation, attend, use_reentrant=False)
            else:
                x = block(x, rotation, attend)
        return x

    def hidden(self, idx: Tensor, positions: Tensor, attend: Attend = causal_attention) -> Tensor:
        """The hidden states that the head reads: (B, T) -> (B, T, n_embd)."""
        x = self.embed(idx, positions)
        x = self.run_blocks(self.transformer.h, x, positions, attend)
        return self.transformer.ln_f(x)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Logits for idx (B, T), and their mean loss against `targets`, the next tokens, where those are not -100."""
        positions = torch.arange(idx.size(1), device=idx.device).expand_as(idx)
        logits = self.lm_head(self.hidden(idx, positions))
        loss = None if targets is None else F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        return logits, loss
