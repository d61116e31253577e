"""The named suites."""

from thinly.bench.cases import Suite
from thinly.bench.suites import (
    block,
    cpu,
    cpu_kernels,
    csr,
    decode,
    encoder,
    few_tokens,
    fixed,
    fp8,
    mlp,
    product,
    recipes,
    registry,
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
    "recipes": Suite("ViT-L and Llama-8B MLPs: fused, MVUE and FP8", recipes.run),
    "step": Suite("a DINOv2-L training step (needs transformers)", step.run),
    "csr": Suite(
        "fp32 SpMM and SDDMM, beside Sputnik's times and cuSPARSE", csr.run, reads_dlmc=True
    ),
    "fixed": Suite("unstructured and 2:4 SparseLinear at training sizes", fixed.run),
    "few-tokens": Suite("the same at 1 to 32 tokens", few_tokens.run),
    "weak-spots": Suite("2:4 at middling token counts, and small eager layers", weak_spots.run),
    "block": Suite("blocks beside Triton's BSR, and masked inputs and outputs", block.run),
    "decode": Suite("a Llama-8B-shaped model in 2:4, one token at a time", decode.run),
    "tuning": Suite("the time to tune 100 layers", tuning.run),
    "cpu": Suite("layers in fp32, beside dense and torch's CSR", cpu.run, "cpu", reads_dlmc=True),
    "cpu-kernels": Suite("each sparse CPU product alone, in fp32", cpu_kernels.run, "cpu"),
    "encoder": Suite("DistilBERT at 90%, inference (needs transformers)", encoder.run, "cpu"),
    "registry": Suite("the host's cost of a registered operator", registry.run, "cpu"),
}
