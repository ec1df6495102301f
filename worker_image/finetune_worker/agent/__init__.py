"""A node's first process. It follows its assignment, runs each attempt's ranks, and reports. It never loads torch."""
