finding: {file: train.py, line_has: "SGD"}
source:
  package: accelerate
  file: accelerate/utils/deepspeed.py
  has: "optimizer_class = DeepSpeedCPUAdam"
not_run: DeepSpeedCPUAdam takes minutes to compile
