"""What runs in a worker pod: the agent, and the ranks that it starts for each attempt."""
