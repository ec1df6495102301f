"""Tests against a real vLLM, which only `make test-vllm` runs."""
