"""The settings that decide a job's memory, and the formulas about them that need no torch."""
