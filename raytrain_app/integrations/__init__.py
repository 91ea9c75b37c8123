"""The only package that imports optional libraries such as transformers, peft and huggingface_hub.

Each library is imported inside the function that needs it, so a job that does not use it runs without it.

`huggingface` loads with transformers, and `hub` asks the Hub without it. `recognition` finds the Hugging Face models
inside any module. `causal_models` loads a language model by name, and `tokenizer_files` finds and packs tokenizers.
`image_classifiers` loads a classifier by name, and reads and writes image processors.

For `raytrain export`, `library_models` finds the model to write, and `merging` merges its adapters.
`classifier_configs` has its configuration describe its head. `saved_models` and `saved_adapters` write it and open it
again, and `model_comparison` compares the result with the trained model.

`lerobot_policies` builds LeRobot's policies and loads their weights, and `lerobot_export` saves them.
"""
