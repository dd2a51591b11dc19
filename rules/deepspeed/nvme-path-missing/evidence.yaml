finding: {file: ds_config.json, line_has: "nvme"}
source:
  package: deepspeed
  file: deepspeed/runtime/zero/stage3.py
  has: "os.path.join(offload_optimizer_config.nvme_path"
not_run: NVMe offload needs libaio and a compiled op
