# Trains LoRA adapters on the UNet of Stable Diffusion 1.5, from pictures with captions. Run it from the repository's
# root. It downloads about 4 GB. docs/diffusion.md shows how to use your own pictures, and how to try it on a CPU.
task:
  use: diffusion
  model: stable-diffusion-v1-5/stable-diffusion-v1-5
  snr_gamma: 5
  condition_dropout: 0.1
finetune:
  lora: {r: 8, lora_alpha: 8, target_modules: [to_q, to_k, to_v, to_out.0]}
data:
  image_size: 512
  sources:
    - path: jobs.captioned:shapes  # or a folder of pictures, with a .txt file beside each
train:
  steps: 500
  batch_size: 4
  gradient_checkpointing: true
optim:
  lr: 1e-4
