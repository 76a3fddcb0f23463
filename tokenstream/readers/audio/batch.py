"""A batch of audio clips."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch


# A dataclass, and not frozen, since Lightning converts a batch's precision field by field.
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AudioBatch:
    """Clips padded with zeros to the longest. It unpacks as the tuple that NeMo's models take."""

    audio: torch.Tensor  # float32 [clips, samples]
    audio_lengths: torch.Tensor  # int64 [clips]
    weights: torch.Tensor  # float32 [clips]: 1, or 0 for filler
    text: list[str]
    sample_keys: list[str]
    meta: list[dict[str, Any]]  # each clip's other fields, and its tags
    tokens: torch.Tensor | None = None  # int64 [clips, longest], with a tokenizer
    token_lengths: torch.Tensor | None = None  # int64 [clips]

    def as_nemo(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """(audio, audio_lengths, tokens, token_lengths)."""
        if self.tokens is None or self.token_lengths is None:
            raise ValueError("This batch has no tokens. Give AudioDataset a tokenizer.")
        return self.audio, self.audio_lengths, self.tokens, self.token_lengths

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.audio, self.audio_lengths) if self.tokens is None else self.as_nemo())

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> AudioBatch:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> AudioBatch:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> AudioBatch:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        moved: dict[str, Any] = {
            name: function(value) for name, value in values.items() if torch.is_tensor(value)
        }
        return dataclasses.replace(self, **moved)

    def __repr__(self) -> str:
        tokens = "" if self.tokens is None else f", tokens={list(self.tokens.shape)}"
        return f"AudioBatch(audio={list(self.audio.shape)}{tokens})"
