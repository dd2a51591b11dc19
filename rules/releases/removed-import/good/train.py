from hub import arguments, new_model, trainer
from torch.optim import AdamW

model = new_model()
optimizer = AdamW(model.parameters())
trainer(arguments(), model)
