from toy import Toy, fit

fit(Toy(), strategy="ddp", precision="16-mixed")
