"""What runs in a rollout pod: the sampler's server, and what brings it the model and each version of the policy."""
