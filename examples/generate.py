"""Generate text with a real checkpoint under any placement.

    python examples/generate.py                                    # the fastest placement for this machine
    python examples/generate.py "cuda:0,100mb;cpu,*"               # an allocation string, or a placement file
    python examples/generate.py --ram 100MB                        # on the CPU, streamed from disk

Needs transformers and accelerate, and downloads 270 MB.
"""

import argparse

import accelerate
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hookparallel as hp


def empty_model(folder: str) -> torch.nn.Module:
    """Weights on meta, and real buffers: the rotary table is in no checkpoint."""
    config = AutoConfig.from_pretrained(folder)
    with accelerate.init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    model.tie_weights()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("placement", nargs="?", default="auto")
    parser.add_argument("--ram", help="compute on the CPU with this much RAM for weights")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    options = parser.parse_args()

    folder = snapshot_download(
        options.model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"
    )
    model, tokenizer = empty_model(folder), AutoTokenizer.from_pretrained(folder)
    placement = hp.Offload("cpu", {"cpu": options.ram, "disk": "*"}) if options.ram else options.placement
    with hp.install(model, placement, weights=folder) as installation:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        tokens = model.generate(**inputs.to(installation.placement.where("")[0]), max_new_tokens=40, do_sample=False)
        print(tokenizer.decode(tokens[0], skip_special_tokens=True), installation.report(), sep="\n\n")


if __name__ == "__main__":
    main()
