"""Plain data: the job, the run, its log records, events and errors."""
