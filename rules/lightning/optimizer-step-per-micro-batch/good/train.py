from toy import Toy, fit


class Mine(Toy):
    updates = 0

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        self.updates += (batch_idx + 1) % 4 == 0


model = Mine()
fit(model, strategy="deepspeed_stage_2", accumulate_grad_batches=4)
print("counted in 20 batches:", model.updates)
