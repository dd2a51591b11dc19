from toy import Toy, fit

fit(Toy(), strategy="deepspeed_stage_2", gradient_clip_val=0.5)
