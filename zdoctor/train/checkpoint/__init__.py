"""Saves, finds, resumes and exports the reference trainer's checkpoints."""
