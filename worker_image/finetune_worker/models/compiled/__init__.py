"""The parts of a model that `strategy.compile` runs through torch.compile. A job without it imports none of this."""
