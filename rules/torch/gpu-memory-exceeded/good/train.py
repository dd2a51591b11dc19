from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

arguments = SFTConfig("out", deepspeed="ds_config.json", per_device_train_batch_size=1, bf16=True)
SFTTrainer("model", arguments, train_dataset=load_dataset("trl-lib/Capybara")["train"]).train()
