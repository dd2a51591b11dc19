finding: {file: accelerate.yaml, line_has: "nvme_path: swap"}
bad: {prints: "path: none"}
good: {prints: "path: swap"}
