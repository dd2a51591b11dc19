import lightning as L
from ranks import Stack, batch

fabric = L.Fabric(devices=2, strategy="ddp")
fabric.launch()
model = fabric.setup(Stack())
print(model.sample(batch()))
