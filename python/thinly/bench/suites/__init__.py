"""The named suites."""

from thinly.bench.cases import Suite
from thinly.bench.suites import (
    block,
    cpu,
    cpu_kernels,
    csr,
    decode,
    encoder,
    fixed,
    fp8,
    mlp,
    product,
    recipes,
    registry,
    step,
    tile,
)

SUITES = {
    "product": Suite("the 2:4 product on nine shapes, beside cuSPARSELt and dense", product.run),
    "tile": Suite("choosing a mask and packing, beside torch's kernel", tile.run),
    "mlp": Suite("a ViT-L MLP, forward and backward", mlp.run),
    "fp8": Suite("the FP8 2:4 product on nine shapes, beside dense FP8", fp8.run),
    "recipes": Suite("ViT-L and Llama-8B MLPs: fused, MVUE and FP8", recipes.run),
    "step": Suite("a DINOv2-L training step (needs transformers)", step.run),
    "csr": Suite("fp32 SpMM and SDDMM, beside Sputnik's times and cuSPARSE", csr.run),
    "fixed": Suite("unstructured and 2:4 SparseLinear at training sizes", fixed.training),
    "few-tokens": Suite("the same at 1 to 32 tokens", fixed.few_tokens),
    "block": Suite("blocks beside Triton's BSR, masked inputs and outputs, tuning", block.run),
    "decode": Suite("a Llama-8B-shaped model in 2:4, one token at a time", decode.run),
    "cpu": Suite("layers in fp32, beside dense and torch's CSR", cpu.run, "cpu"),
    "cpu-kernels": Suite("each sparse CPU product alone, in fp32", cpu_kernels.run, "cpu"),
    "encoder": Suite("DistilBERT at 90%, inference (needs transformers)", encoder.run, "cpu"),
    "registry": Suite("the host's cost of a registered operator", registry.run, "cpu"),
}
