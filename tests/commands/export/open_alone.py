"""Opens exported folders as their user would, without raytrain. It is run as a script, with a JSON file of cases."""

import json
import sys
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from PIL import Image


def open_and_run(case):
    if "latents" in case:
        names = {"diffusers": diffusers}
        exec(case["usage"] if case["usage"].startswith("pipeline") else f"pipeline = {case['usage']}", names)
        output = names["pipeline"].unet(torch.tensor(case["latents"]), 500, torch.tensor(case["states"]))
        return {"logits": output.sample.tolist()}
    model = eval(case["usage"], {"peft": peft, "transformers": transformers})
    if "image" in case:
        processor = transformers.AutoImageProcessor.from_pretrained(case["folder"])
        inputs = processor(Image.open(case["image"]), return_tensors="pt")
        return {"logits": model(**inputs).logits[0].tolist(), "labels": list(model.config.id2label.values())}
    tokenizer = transformers.AutoTokenizer.from_pretrained(case["folder"])
    logits = model(input_ids=torch.tensor([case["input_ids"]])).logits
    prompt = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(input_ids=prompt["input_ids"], max_new_tokens=4, do_sample=False)
    return {"logits": logits.tolist(), "answer": tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    with torch.no_grad():
        results = {name: open_and_run(case) for name, case in json.loads(file.read_text()).items()}
    assert "raytrain_app" not in sys.modules
    file.write_text(json.dumps(results))
