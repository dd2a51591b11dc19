import lightning as L
from ranks import Stack

fabric = L.Fabric(devices=2, strategy="ddp")
fabric.launch()
model = fabric.setup(Stack())
