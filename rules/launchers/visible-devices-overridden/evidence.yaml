finding: {file: run.sh, line_has: "CUDA_VIS"}
replay: {ranks: 1}
bad: {prints: "gpus: {'localhost': [0, 1]}"}
good: {prints: "gpus: {'localhost': [4, 5]}"}
