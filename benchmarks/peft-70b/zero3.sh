accelerate launch --num_processes 8 --mixed_precision bf16 --use_deepspeed --zero_stage 3 \
    --zero3_init_flag true --zero3_save_16bit_model true --gradient_accumulation_steps 4 train.py
