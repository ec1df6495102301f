"""OpenAI's API over a sampler: rendering chats, parsing answers, and recording an episode's tokens."""
