finding: {file: train.py, line_has: "dcp.load"}
bad: {prints: "Adam's steps after the resume: 3"}
good: {prints: "Adam's steps after the resume: 6"}
