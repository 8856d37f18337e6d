"""Preparing conversations, against TRL."""
