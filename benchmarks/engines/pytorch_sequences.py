"""minidl's sequence layers as PyTorch modules, on tensors of shape (batch, channels, length).

A constructor's `layer` holds the layer's options, and its `x` is an example input.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from .description import Options


class MaskedModule(nn.Module):
    """A module whose result depends on which positions are padding."""

    token_mask: Tensor | None = None  # (batch, length), False at padding; None if there is no padding


class Embedding(nn.Embedding):
    """Maps token ids (batch, length) to vectors. Padding, whose id is -1, gets the vector of id 0."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.long().clamp(min=0)).mT


class PositionEmbedding(nn.Module):
    """Adds a learned vector to each position."""

    def __init__(self, layer: Options, x: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(x.shape[2], x.shape[1]))

    def forward(self, x: Tensor) -> Tensor:
        return (x.mT + self.weight[: x.shape[2]]).mT


class Attention(MaskedModule, nn.MultiheadAttention):
    """Self-attention on nn.MultiheadAttention's parameters, computed as nanoGPT does, which is faster."""

    def __init__(self, layer: Options, x: Tensor) -> None:
        channels, length = x.shape[1:]
        super().__init__(channels, layer["heads"], layer.get("dropout", 0.0), layer.get("bias", True))
        self.causal = layer.get("causal", False)
        key_channels = layer.get("kv_heads", self.num_heads) * self.head_dim
        self.projection_sizes = [channels, key_channels, key_channels]
        self.in_proj_weight = nn.Parameter(self.in_proj_weight[: sum(self.projection_sizes)].clone())
        if self.in_proj_bias is not None:
            self.in_proj_bias = nn.Parameter(self.in_proj_bias[: sum(self.projection_sizes)].clone())
        self.rotary = layer.get("rotary", False)
        frequencies = layer.get("rotary_base", 1e4) ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(length), frequencies).tile(2)
        self.cosines = angles.cos()
        self.sines = angles.sin()

    def rotate_heads(self, heads: Tensor) -> Tensor:
        """Apply rotary embeddings to `heads` (batch, heads, length, size), as Hugging Face's Llama does."""
        first_half, second_half = heads.chunk(2, 3)
        return heads * self.cosines + torch.cat([-second_half, first_half], 3) * self.sines

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        projections = functional.linear(x.mT, self.in_proj_weight, self.in_proj_bias)
        query, key, value = (
            projection.unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in projections.split(self.projection_sizes, 2)
        )
        if self.rotary:
            query, key = self.rotate_heads(query), self.rotate_heads(key)
        attention_mask = None
        # Padding is at the end of a sequence, so a causal mask already hides it.
        if self.token_mask is not None and not self.causal:
            attention_mask = self.token_mask[:, None, None]
        dropout_rate = self.dropout if self.training else 0.0
        context = functional.scaled_dot_product_attention(
            query, key, value, attention_mask, dropout_rate, self.causal, enable_gqa=key.shape != query.shape
        )
        return self.out_proj(context.transpose(1, 2).flatten(2)).mT


class RecurrentMixin(MaskedModule):
    """Adapts nn.LSTM or nn.GRU. With `output: last`, it returns the final hidden state (batch, features)."""

    def __init__(self, layer: Options, x: Tensor) -> None:
        super().__init__(  # type: ignore[call-arg]
            x.shape[1], layer["size"], batch_first=True, bidirectional=layer.get("bidirectional", False)
        )
        self.returns_final_state = layer.get("output") == "last"

    # torch.compile never compiles a recurrent layer, and resumes in the wrong branch after one.
    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        if self.token_mask is None:
            outputs, state = super().forward(x.mT)
        else:
            lengths = self.token_mask.sum(1)
            packed_inputs = rnn.pack_padded_sequence(x.mT, lengths, batch_first=True, enforce_sorted=False)
            packed_outputs, state = super().forward(packed_inputs)
            outputs, _ = rnn.pad_packed_sequence(packed_outputs, batch_first=True, total_length=x.shape[2])
        if not self.returns_final_state:
            return outputs.mT
        hidden_state = state[0] if isinstance(state, tuple) else state
        return hidden_state.transpose(0, 1).flatten(1)


class LSTM(RecurrentMixin, nn.LSTM):  # type: ignore[misc]
    pass


class GRU(RecurrentMixin, nn.GRU):  # type: ignore[misc]
    pass


class SequencePool(MaskedModule):
    """Global `max` or `avg` pooling over the positions that are not padding. Returns (batch, channels)."""

    def __init__(self, pool_type: str) -> None:
        super().__init__()
        self.pool_type = pool_type

    def forward(self, x: Tensor) -> Tensor:
        if self.token_mask is None:
            return x.mT.amax(1) if self.pool_type == "max" else x.mT.mean(1)
        mask = self.token_mask[:, None]
        if self.pool_type == "max":
            return x.where(mask, -torch.inf).amax(2)
        return x.where(mask, 0).sum(2) / mask.sum(2)
