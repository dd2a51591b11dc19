# Teaches a small chat model to answer like a ship's captain, with LoRA. It downloads 270 MB.
#   zdoctor train examples/chat/smollm2.yaml
#   zdoctor predict runs/smollm2 --prompt "What is the capital of Peru?"
#   zdoctor export runs/smollm2 --output captain
zdoctor: 2
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}}
data: {path: chats.jsonl, epochs: 2, global_batch: 4}
optimizer: {lr: 1.0e-3}
