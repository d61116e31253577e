// Stored checkpoints, whose numbers tests/python/zoo.py gives by formula. The Python tests compare
// every kind of layer with its twin.
#include <sys/stat.h>

#include "files.h"

namespace thinly::test {
namespace {

constexpr DType kFloat = DType::kFloat32;

float number(int64_t index, int64_t salt) {
  return (static_cast<float>((index * index * 7 + index * 31 + salt * 17) % 251) - 125.5F) / 512;
}

/// `salt` is the weight's place among the model's parameters.
template <class Keeps>
void expect_layer(const Checkpoint& checkpoint, const std::string& name, int salt,
                  const Keeps& keeps) {
  Layer layer = checkpoint.layer(name, {}, kFloat);
  const int64_t in = layer.in_features();
  const int64_t out = layer.out_features();
  for (const int64_t tokens : {int64_t{1}, in, int64_t{0}, int64_t{5}}) {
    const std::vector<float> y = unit_products(layer, tokens);
    for (int64_t i = 0; i < tokens * out; ++i) {
      const int64_t row = i % out;
      const int64_t col = i / out;
      const float bias = name == "block" ? 0 : number(row, salt + 1);
      ASSERT_EQ(y[i], bias + (keeps(row % 32, col) ? number(row * in + col, salt) : 0))
          << name << " at " << row << ", " << col;
    }
  }
}

TEST(Checkpoint, EachVersionGivesTheLayersThatWereSaved) {
  for (const char* name :
       {"version-1.safetensors", "version-1", "version-2.safetensors", "version-2"}) {
    SCOPED_TRACE(name);
    const Checkpoint checkpoint(stored(name));
    EXPECT_EQ(checkpoint.layer("csr").dtype(), DType::kFloat16);
    EXPECT_EQ(checkpoint.tensor("head.weight").bytes, checkpoint.tensor("embedding.weight").bytes);
    EXPECT_EQ(checkpoint.tensor("head.weight").shape, (std::vector<int64_t>{10, 40}));
    expect_layer(checkpoint, "bitmask", 1,
                 [](int64_t row, int64_t col) { return (row * 3 + col * 7) % 5 == 0; });
    expect_layer(checkpoint, "block", 5,
                 [](int64_t row, int64_t col) { return (row / 16 + col / 16) % 2 == 0; });
    expect_layer(checkpoint, "csr", 12,
                 [](int64_t row, int64_t col) { return (row * 13 + col) % 97 == 0; });
  }
  expect_layer(Checkpoint(stored("version-1")), "two_four", 3, [](int64_t row, int64_t col) {
    return (row + col / 4 + col) % 4 < 2 && (row + col) % 11 != 0;
  });
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

/// Each keeps about half of its weights, and at most two of four. `salt` is as above.
void expect_experts(const StoredExperts& experts, int salt, float tolerance) {
  const int64_t in = experts.in_features;
  const int64_t out = experts.out_features;
  const std::vector<float> y = unit_products(experts);
  const auto* bits = reinterpret_cast<const uint8_t*>(experts.bitmask.bytes.data());
  int64_t kept = 0;
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    // The dense weights are (experts, in, out), as `y` is.
    const int64_t row = i / (in * out) * out + i % out;
    const int64_t col = i / out % in;
    const bool keeps = (bits[row * ceil_div(in, 8) + col / 8] >> col % 8 & 1) != 0;
    ASSERT_NEAR(y[i], number(row, salt + 1) + (keeps ? number(i, salt) : 0), tolerance) << i;
    kept += keeps ? 1 : 0;
  }
  EXPECT_GT(kept, std::ssize(y) * 45 / 100);
}

TEST(Checkpoint, ExpertsRunInTheGroupedProduct) {
  const Checkpoint checkpoint(stored("version-2-experts.safetensors"));
  EXPECT_TRUE(checkpoint.layers().empty());
  EXPECT_EQ(checkpoint.experts(),
            (std::vector<std::string>{"pruned.down_proj", "pruned.gate_up_proj", "semi.down_proj",
                                      "semi.gate_up_proj"}));
  expect_experts(checkpoint.experts("pruned.gate_up_proj"), 0, 0);
  expect_experts(checkpoint.experts("pruned.down_proj"), 2, 0.01F);
  expect_experts(checkpoint.experts("semi.gate_up_proj"), 4, 0);
  expect_experts(checkpoint.experts("semi.down_proj"), 6, 0);
  EXPECT_REJECTED(checkpoint.layer("semi.down_proj"), "read it with experts()");
  EXPECT_REJECTED(checkpoint.experts("semi"), "experts() lists them");

  const Scratch scratch;
  const std::string whole = contents(stored("version-2-experts.safetensors"));
  EXPECT_REJECTED(Checkpoint(scratch.write(replaced(whole, R"(experts\": 3)", R"(experts\": 7)"))),
                  "not those of 7 experts");
}

TEST(Checkpoint, AFileThatIsWrongIsRefusedByName) {
  const Scratch scratch;
  const std::string whole = contents(stored("version-1.safetensors"));
  const auto with = [&](const std::string& from, const std::string& to) {
    return Checkpoint(scratch.write(replaced(whole, from, to)));
  };
  EXPECT_REJECTED(Checkpoint(scratch.folder / "absent"), "absent: it cannot be opened");
  EXPECT_REJECTED(Checkpoint(scratch.write("")), "truncated");
  EXPECT_REJECTED(Checkpoint(scratch.write(std::string(20, '\xFF'))), "header is longer");
  EXPECT_REJECTED(Checkpoint(scratch.write(whole.substr(0, whole.size() - 1))), "truncated");
  EXPECT_REJECTED(Checkpoint(scratch.write(whole + " ")), "after its last tensor");
  EXPECT_REJECTED(with(R"(version\":1)", R"(version\":3)"), "upgrade thinly");
  EXPECT_REJECTED(with(R"(version\":1)", R"(version\":2)"), "operand");
  EXPECT_REJECTED(with("SparseInput", "SparseOther"), "'SparseOtherLinear' is unknown");
  EXPECT_REJECTED(with("[40,20]", "[40,21]"), "'two_four.values': its shape and dtype");
  EXPECT_REJECTED(with("[40,20]", "[20,40]").layer("two_four"), "must be (40, 20)");
  EXPECT_REJECTED(with(":300", ":200").layer("csr"), "the layer 'csr': its pattern_shape");
  ASSERT_EQ(mkfifo((scratch.folder / "pipe").c_str(), 0600), 0);
  EXPECT_REJECTED(Checkpoint(scratch.folder / "pipe"), "a pipe");

  const Checkpoint good(scratch.write(whole));
  EXPECT_REJECTED(good.layer("head"), "layers() lists them");
  EXPECT_REJECTED(good.layer("inputs"), "dense weight");
  Layer half = good.layer("csr");
  EXPECT_REJECTED(unit_products(half, 1), "x is float32, but must be float16");
  resize_file(scratch.folder / "model.safetensors", 100);
  EXPECT_REJECTED(good.layer("csr"), "truncated");
}

TEST(Checkpoint, AFolderIsReadWholeAndNothingOutsideIt) {
  const Scratch scratch;
  EXPECT_REJECTED(Checkpoint{scratch.folder}, "no thinly.json");
  const std::string manifest = contents(stored("version-1") / "thinly.json");
  scratch.write(manifest, "thinly.json");
  EXPECT_REJECTED(Checkpoint{scratch.folder}, "the shard thinly-");
  scratch.write(replaced(manifest, "\"thinly-", "\"thinly-/../"), "thinly.json");
  EXPECT_REJECTED(Checkpoint{scratch.folder}, "not a name that thinly gives");
  scratch.write(R"({"version": 1, "x": )" + std::string(20'000, '['), "thinly.json");
  EXPECT_REJECTED(Checkpoint{scratch.folder}, "the manifest is truncated or damaged");

  copy(stored("version-1"), scratch.folder / ".thinly-ready");
  const Checkpoint opened(scratch.folder);
  remove_all(scratch.folder / ".thinly-ready");
  EXPECT_EQ(opened.layer("mlp.0").out_features(), 16);
  scratch.write("{}", "config.json");
  scratch.write("");
  EXPECT_REJECTED(Checkpoint{scratch.folder}, "two models");
}

}  // namespace
}  // namespace thinly::test
