"""Generates tokens for token ids: the built-in sampler, and clients of samplers elsewhere. It knows no chat."""
