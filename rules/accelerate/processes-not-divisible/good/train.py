from accelerate import Accelerator

Accelerator()
