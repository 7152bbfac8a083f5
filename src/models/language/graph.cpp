#include "models/language/graph.h"
#include "engine/core/fail.h"

namespace headwise::language {

std::string to_string(const Shape& shape) {
  const auto spelled = [](Index size) { return size == free_length ? "None" : std::to_string(size); };
  return concatenate('(', listed(shape, spelled), shape.size() == 1 ? ",)" : ")");
}

Index element_count(const Shape& shape) {
  constexpr Index saturated = Index{1} << 50;
  Index count = 1;
  for (const Index size : shape) count = count > saturated / larger(size, 1) ? saturated : count * larger(size, 1);
  return count;
}

Index Graph::parameter_count() const {
  Index count = 0;
  for (const Layer& layer : layers) count += layer.parameters;
  return count;
}

bool Graph::gives_probabilities() const {
  const Node* node = &nodes[output];
  while (node->applies(Activation::linear) || node->is<op::Dropout, op::Pooling, op::Flatten>())
    node = &nodes[node->inputs[0]];
  return node->applies(Activation::softmax) || node->applies(Activation::sigmoid);
}

}  // namespace headwise::language
