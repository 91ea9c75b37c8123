"""Small tools that know nothing about jobs or training. Each module can be read by itself.

- `storage` has `Location`, which is a path on a local disk or in object storage. Most packages use it.
- `outage` waits for storage that is failing, and `partial_files` deletes the unfinished files of a killed process.
- `tensor_stream` reads a safetensors file one tensor at a time.
- `hashing` derives random numbers and shuffles from the seed, without a generator's state.
- `image_ops` and `tokenizer` convert camera frames and text in the same way for training and for inference.
- `image_values` turns a Pillow image into a table's values, for training and for `predict`.
- `chat_messages` and `chat_template` read a conversation and apply a chat template to it, for `tokenizer`.
- `submission` handles the paths that behave differently under `ray job submit`.
- `imports` makes the import of torch and Ray faster.
- `user_code` describes an exception from the user's code by its message and one frame.
"""
