accelerate launch --num_processes 8 --mixed_precision bf16 --use_deepspeed --zero_stage 3 \
    --zero3_init_flag true --zero3_save_16bit_model true \
    train.py --output_dir out --bf16 --gradient_checkpointing "$@"
