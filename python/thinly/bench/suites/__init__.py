"""The named suites."""

from thinly.bench.cases import Suite
from thinly.bench.suites import (
    block,
    cpu,
    cpu_kernels,
    csr,
    decode,
    encoder,
    experts,
    few_tokens,
    fixed,
    fp8,
    int8,
    llama,
    mlp,
    product,
    recipes,
    refit,
    registry,
    serving,
    step,
    tile,
    tuning,
    weak_spots,
)

SUITES = {
    "product": Suite("the 2:4 product on nine shapes, beside cuSPARSELt and dense", product.run),
    "tile": Suite("choosing a mask and packing, beside torch's kernel", tile.run),
    "mlp": Suite("a ViT-L MLP, forward and backward", mlp.run),
    "fp8": Suite("the FP8 2:4 product on nine shapes, beside dense FP8", fp8.run),
    "recipes": Suite(
        "MLPs: fused, MVUE, FP8 and sparse activations", recipes.run, ahead=recipes.AHEAD
    ),
    "step": Suite("a DINOv2-L training step (needs transformers)", step.run),
    "llama": Suite(
        "a Llama training step, beside float8 (needs transformers and torchao)",
        llama.run,
        ahead=llama.AHEAD,
    ),
    "serving": Suite(
        "2:4 at 1 to 4096 tokens, beside dense in bf16 and in FP8", serving.run, ahead=serving.AHEAD
    ),
    "sweep": Suite(
        "the same on other shapes, roughly, at the counts between",
        serving.sweep,
        ahead=[serving.sweep],
    ),
    "experts": Suite("sparse experts, served and trained (needs transformers)", experts.run),
    "csr": Suite("fp32 SpMM and SDDMM, beside cuSPARSE", csr.run, reads_dlmc=True),
    "fixed": Suite("unstructured and 2:4 SparseLinear at training sizes", fixed.run),
    "few-tokens": Suite("the same at 1 to 32 tokens", few_tokens.run),
    "weak-spots": Suite("small eager layers, which the host bounds", weak_spots.run),
    "block": Suite(
        "blocks beside Triton's BSR, and masked inputs and outputs", block.run, ahead=[block.run]
    ),
    "decode": Suite(
        "a Llama-8B-shaped model in 2:4, one token at a time", decode.run, ahead=[decode.run]
    ),
    "tuning": Suite("the time to tune 100 layers", tuning.run),
    "refit": Suite("Refit on a block of Llama-8B's shape (needs transformers)", refit.run),
    "cpu": Suite("layers in fp32, beside dense and torch's CSR", cpu.run, "cpu", reads_dlmc=True),
    "cpu-kernels": Suite("each sparse CPU product alone, in fp32", cpu_kernels.run, "cpu"),
    "encoder": Suite("DistilBERT at 90%, inference (needs transformers)", encoder.run, "cpu"),
    "int8": Suite(
        "a pretrained encoder, beside int8 (needs transformers, onnxruntime and onnx)",
        int8.run,
        "cpu",
    ),
    "registry": Suite("the host's cost of a registered operator", registry.run, "cpu"),
}
