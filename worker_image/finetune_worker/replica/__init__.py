"""A rollout pod's process: it loads the trainer's versions of the policy into a sampler, built in or vLLM's."""
