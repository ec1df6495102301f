"""Rewards that ship with the worker. They run in the processes of the user's functions, and never import torch."""
