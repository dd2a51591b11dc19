from toy import Toy, fit


class Mine(Toy):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if loss > 0:
            return None
        return loss


fit(Mine(), strategy="ddp")
