"""Where a job's workers live: in pods, or in processes on this machine. All the operator's I/O is here."""
