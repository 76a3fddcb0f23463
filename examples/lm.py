"""A small causal transformer that keeps packed documents apart. The other examples train it."""

import torch
from torch import nn
from torch.nn import functional as F


class TinyTransformer(nn.Module):
    def __init__(
        self, vocab_size: int, seq_len: int, width: int = 128, layers: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        # Positions restart at each document, so counting the zeros numbers the documents.
        document = (position_ids == 0).cumsum(dim=1)
        may_attend = (document[:, :, None] == document[:, None, :]).tril()[:, None]
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, may_attend)
        return self.head(hidden)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor, may_attend: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.project(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=may_attend)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A sum is 0 on a batch of filler, where a mean would be NaN. Labels come unshifted."""
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
