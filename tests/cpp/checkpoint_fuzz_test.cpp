// Whatever a file holds, the reader refuses it with std::invalid_argument or gives layers that run.
//
// The test damages stored checkpoints at random. scripts/fuzz-core.sh has libFuzzer do so.
#include <map>

#include "files.h"

namespace thinly::test {
namespace {

using Results = std::map<std::string, std::vector<float>>;

/// The results of those layers that are accepted.
Results run_all(std::string_view bytes) {
  static const Scratch scratch;
  const Path path = scratch.write(bytes);
  Results results;
  rejection([&] {
    const Checkpoint checkpoint(path);
    for (const std::string& name : checkpoint.layers()) {
      rejection([&] {
        Layer layer = checkpoint.layer(name, {}, DType::kFloat32);
        // An empty pattern may be of any size.
        if (layer.in_features() + layer.out_features() > 10'000) return;
        unit_products(layer, 1);
        results[name] = unit_products(layer, 10);
      });
    }
    for (const std::string& name : checkpoint.experts()) {
      rejection([&] {
        const StoredExperts experts = checkpoint.experts(name);
        if (experts.count * (experts.in_features + experts.out_features) > 1000) return;
        results[name] = unit_products(experts);
      });
    }
  });
  return results;
}

size_t header_end(const std::string& bytes) {
  uint64_t length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), sizeof(length));
  return sizeof(length) + length;
}

TEST(CheckpointFuzz, DamageIsRefusedOrHarmless) {
  constexpr std::string_view kSyntax = "0123456789-,:[]{}\"\\.e ";
  std::mt19937 random(0);
  std::array<int, 2> outcomes = {};
  for (const char* name :
       {"version-1.safetensors", "version-2.safetensors", "version-2-experts.safetensors"}) {
    const std::string whole = contents(stored(name));
    const size_t layers = run_all(whole).size();
    for (int round = 0; round < 120; ++round) {
      std::string bytes = whole;
      // Sizes lie in the header's digits, and indices at the start of the data.
      size_t place = random() % (header_end(whole) + 1000);
      if (round % 3 == 0)
        place = whole.find_first_of("0123456789", random() % (header_end(whole) - 30));
      bytes.at(place) = round % 3 == 2 ? static_cast<char>(random())
                                       : kSyntax[random() % (round % 3 == 0 ? 10 : kSyntax.size())];
      if (round % 20 == 0) bytes.resize(random() % whole.size());
      ++outcomes.at(run_all(bytes).size() == layers ? 1 : 0);
    }
  }
  EXPECT_GT(std::min(outcomes[0], outcomes[1]), 10);
}

TEST(CheckpointFuzz, NoFlippedBitOfVersionTwoChangesAResult) {
  const std::string whole = contents(stored("version-2.safetensors"));
  const Results expected = run_all(whole);
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 40; ++round) {
    std::string bytes = whole;
    char& byte = bytes.at(header_end(whole) + random() % (whole.size() - header_end(whole)));
    byte = static_cast<char>(byte ^ 1 << random() % 8);
    const Results results = run_all(bytes);
    for (const auto& [name, result] : results) ASSERT_EQ(result, expected.at(name)) << name;
    refused += results.size() < expected.size() ? 1 : 0;
  }
  EXPECT_GT(refused, 5);
}

}  // namespace
}  // namespace thinly::test

#ifdef THINLY_FUZZER
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  thinly::test::run_all({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
#endif
