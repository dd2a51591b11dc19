finding: {file: config.yaml, line_has: "total_steps"}
bad: {raises: "Interpolation key 'total_steps' not found"}
good: {prints: "finished"}
