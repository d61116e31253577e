"""The named suites."""

from thinly.bench.cases import Suite
from thinly.bench.suites import (
    cpu,
    cpu_kernels,
    encoder,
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
    "cpu": Suite("layers in fp32, beside dense and torch's CSR", cpu.run, "cpu"),
    "cpu-kernels": Suite("each sparse CPU product alone, in fp32", cpu_kernels.run, "cpu"),
    "encoder": Suite("DistilBERT at 90%, inference (needs transformers)", encoder.run, "cpu"),
    "registry": Suite("the host's cost of a registered operator", registry.run, "cpu"),
}
