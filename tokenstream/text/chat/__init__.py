"""Conversations to text, through a chat template, with the spans that carry a loss."""
