"""CausalLM, and what calls or checks any language model."""
