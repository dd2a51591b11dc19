finding: {file: requirements.txt, line_has: "deepspeed==0.16.3"}
bad: {prints: "I/O threads: 1"}
good: {prints: "I/O threads: 4"}
