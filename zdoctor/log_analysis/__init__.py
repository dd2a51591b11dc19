"""A job's log to its first real error, in one pass and in bounded memory."""
