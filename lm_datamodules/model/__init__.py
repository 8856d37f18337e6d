"""`CausalLM`, and loading, calling and checking any language model."""
