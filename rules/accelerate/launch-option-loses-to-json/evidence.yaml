finding: {file: run.sh, line_has: "--zero_stage"}
bad: {prints: "stage: 2"}
good: {prints: "stage: 3"}
