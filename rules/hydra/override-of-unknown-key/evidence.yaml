finding: {file: run.sh, line_has: "trainer.precision"}
bad: {raises: "Could not override 'trainer.precision'"}
good: {prints: "finished"}
