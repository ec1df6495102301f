"""From the user's files to micro-batches: reading, formats, chat templates, the tokenised store, order and packing."""
