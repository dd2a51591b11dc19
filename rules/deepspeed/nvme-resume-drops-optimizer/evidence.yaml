finding: {file: ds_config.json, line_has: '"device"'}
source:
  package: deepspeed
  file: deepspeed/runtime/engine.py
  has: "if load_zero_checkpoint and not self.zero_nvme_offload_optimizer():"
not_run: NVMe offload needs libaio, and compiles an extension for minutes
