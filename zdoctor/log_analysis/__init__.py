"""Find the first real error in a job's log, in one pass and in bounded memory.

`triage.triage` is the entry point. `reading` streams the file to a `scanner.Scanner`, which turns
tracebacks, exit reports and known messages into `records.ErrorRecord`s. `keywords` finds the lines
worth that, `repeats` turns down blocks that show nothing new, and `unread` notes their ranks.
`root_cause` selects the record that ended the job, `explain` writes the finding, and `linking` adds
what `check` found in the job's files. `loss_curve` and `skipped_steps` report a loss that does not
improve.
"""
