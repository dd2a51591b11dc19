import os

from hub import arguments, trainer

job = trainer(arguments(fsdp=True, fsdp_config={"state_dict_type": "FULL_STATE_DICT"}))
job.save_model("final")
print("written:", os.path.exists("final/model.safetensors"))
