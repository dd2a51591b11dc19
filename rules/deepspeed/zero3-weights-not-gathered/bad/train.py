import os

from zero import train

engine = train("ds_config.json")
engine.save_16bit_model("out")
print("written:", os.path.exists("out/pytorch_model.bin"))
