#include "models/language/graph.h"

namespace headwise::language {

std::string to_string(const Shape& shape) {
  std::string text = "(";
  for (const Index size : shape)
    text += (text.size() > 1 ? ", " : "") + (size == free_length ? "None" : std::to_string(size));
  return text + (shape.size() == 1 ? ",)" : ")");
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
  for (const Node* node = &nodes[output];; node = &nodes[node->inputs[0]]) {
    const auto* function = std::get_if<op::Activation>(&node->operation);
    if (function != nullptr && *function != op::Activation::linear)
      return *function == op::Activation::softmax || *function == op::Activation::sigmoid;
    const bool passes_them_on = function != nullptr || std::holds_alternative<op::Dropout>(node->operation) ||
                                std::holds_alternative<op::Pooling>(node->operation) ||
                                std::holds_alternative<op::Flatten>(node->operation);
    if (!passes_them_on) return false;
  }
}

}  // namespace headwise::language
