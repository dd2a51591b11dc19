from accelerate import Accelerator

plugin = Accelerator().state.deepspeed_plugin
print("path:", plugin.offload_optimizer_nvme_path)
