// One direction of a semi-sparse layer, or of an MLP of them, under any recipe.
//
// The layers come as (last), (first, last) or (gate, up, last). Each tensor is freed after its last
// use, since an MLP must need no more memory than the dense one.
#pragma once

#include "torch/two_four.h"

namespace thinly::adapter {

struct Settings {
  Operand operand;
  two_four::Algorithm algorithm;
  fused::Activation activation;
  bool mvue;
  bool keeps_weights;  ///< Whether forward keeps the weights' transposes, or backward makes them.
  int64_t needed;      ///< A bit for each of x, w0, b0, w1, ... whose gradient may be asked for.
};

/// What forward keeps for backward. python/thinly/functional/_semi_sparse.py gives the same shapes.
struct Saved {
  std::array<Part, 3> weights;  ///< Each one's transpose as an operand if kept, then any mask.
  Part input;                   ///< Only where it is not x itself.
  Part pre;
  Part up;
  Part hidden;
};

struct Gradients {
  std::array<Part, 2> input;  ///< A term from each layer that reads it.
  std::array<Part, 3> weights;
  std::array<Part, 3> biases;
};

class Pass {
 public:
  Pass(Products& products, const Settings& settings, const std::array<Part, 3>& weights);

  /// Fills `saved`. Where the last product is sparse in its input, the caller adds the last bias.
  Tensor forward(const Tensor& x, const std::array<Part, 3>& biases);

  /// With `owns_saved`, the tensors in `saved` are the call's own aliases, which it empties.
  Gradients backward(const Tensor& grad, const Part& x, const Part& seed, bool owns_saved);

  Saved saved;

 private:
  // semi_sparse.cpp: what the recipes share.
  bool needs(int input) const { return (settings_.needed >> input & 1) != 0; }
  bool trains(int layer) const { return needs(1 + 2 * layer); }
  bool trains_firsts() const { return trains(0) || (last_ == 2 && trains(1)); }
  bool passes_gradient(int layer) const;
  bool keeps_transposes() const;
  MatrixView weight(int layer) const { return weights_[layer]->view; }
  Matrix result(Shape shape, int64_t features) const;
  void release(Part& part) const;

  Dense take(const Matrix& x, const float* maxima, bool trained, Part& kept);
  Matrix as_dense_operand(int layer) const;
  Dense dense_weight(int layer);
  Dense dense_transpose(int layer);
  Wanted wanted_of_gradient(int layer) const;
  Dense transposed_input(const Part& kept, int layer, int64_t tokens);
  Matrix weight_gradient_room(int layer) const;
  void find_weight_gradient(int layer, const Matrix& grad, const Forms& forms, const Part& kept);

  // sparse_weights.cpp: "weights" and "none".
  Sparse pack(int layer, const Dense& x, bool fused);
  Sparse transpose(int layer, const Dense& grad, bool fused);
  Matrix apply(int layer, const Dense& x, const Shape& shape);
  Tensor pass_back(int layer, const Dense& grad, const Shape& shape);
  Matrix activate(const Dense& x);
  std::array<Part, 2> deactivate(const Dense& grad);
  Tensor weights_forward(const Tensor& x);
  bool small_backward(const Matrix& grad, const Part& x);
  void weights_backward(const Tensor& grad, const Part& x);

  // sparse_activations.cpp: "activations".
  Sparse keep_hidden(const Tensor& x);
  std::array<Part, 2> pass_hidden(const Sparse& hidden, const Dense& grad);
  Tensor activations_forward(const Tensor& x);
  void activations_backward(const Tensor& grad, const Part& x);

  // sparse_input.cpp: "input".
  Tensor input_forward(const Tensor& x);
  void input_backward(const Tensor& grad);

  Products& products_;
  Settings settings_;
  std::array<std::optional<Matrix>, 3> weights_;
  std::array<Part, 3> biases_;
  int last_ = 0;
  Part seed_;
  bool owns_saved_ = false;
  Gradients gradients_;
};

}  // namespace thinly::adapter
