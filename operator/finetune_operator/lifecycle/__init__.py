"""Every decision about a job, as pure functions of the job, what was seen of its workers, and the time."""
