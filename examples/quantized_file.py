"""Run a diffusers pipeline with the quantized files that you have for ComfyUI.

    python examples/quantized_file.py Wan-AI/Wan2.1-T2V-14B-Diffusers "a fox at dawn" \\
        transformer=wan2.1_t2v_14B_fp8_scaled.safetensors text_encoder=umt5_xxl_fp8_e4m3fn_scaled.safetensors

Only the models that you give no file for are downloaded. Needs diffusers, transformers, Pillow and
hookparallel[quantized].
"""

import argparse

from diffusers import DiffusionPipeline

import hookparallel as hp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pipeline", help="a name on the model hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("files", nargs="+", metavar="MODEL=FILE", help="like transformer=wan_int8.safetensors")
    parser.add_argument("--placement", default="auto")
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--output", default="result.png", help="a video becomes an animation: try .webp")
    options = parser.parse_args()
    if not all("=" in each for each in options.files):
        parser.error("write each file like transformer=wan_int8.safetensors")
    files = dict(each.split("=", 1) for each in options.files)

    pipe = hp.from_pretrained(DiffusionPipeline, options.pipeline, options.placement, dtype=options.dtype, **files)
    sizes = {"height": options.size, "width": options.size}
    result = pipe(prompt=options.prompt, num_inference_steps=options.steps, output_type="pil", **sizes)
    first, *others = result.frames[0] if hasattr(result, "frames") else result.images
    first.save(options.output, save_all=bool(others), append_images=others, duration=1000 / 16)
    print(hp.installation_of(pipe).report())


if __name__ == "__main__":
    main()
