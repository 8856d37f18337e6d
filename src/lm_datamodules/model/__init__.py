"""CausalLM: a small LightningModule for any causal language model."""

from .causal_lm import CausalLM

__all__ = ["CausalLM"]
