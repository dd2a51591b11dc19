import os

from zero import train

train("ds_config.json")
print("writes to disk:", os.path.exists("swap"))
