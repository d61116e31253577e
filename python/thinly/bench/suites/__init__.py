"""The named suites."""

from thinly.bench.cases import Suite
from thinly.bench.suites import mlp, product, step, tile

SUITES = {
    "product": Suite("the 2:4 product on nine shapes, beside cuSPARSELt and dense", product.run),
    "tile": Suite("choosing a mask and packing, beside torch's kernel", tile.run),
    "mlp": Suite("a ViT-L MLP, forward and backward", mlp.run),
    "step": Suite("a DINOv2-L training step (needs transformers)", step.run),
}
