#include "models/runtime/trainer.h"

#include <charconv>

#include "engine/core/fail.h"
#include "models/language/names.h"
#include "models/store/utf8.h"

namespace headwise::runtime {
namespace {

std::u32string without_case(std::string_view name) {
  std::u32string result;
  while (!name.empty()) {
    for (const char32_t character : folded(take_character(name), Folding::unicode)) {
      if (character != 0) result += character;
    }
  }
  return result;
}

Index class_index(const std::string& key, const std::vector<std::string>& names, Index count) {
  Index index = -1;
  const bool is_number = std::from_chars(key.data(), key.data() + key.size(), index).ptr == key.data() + key.size();
  if (!is_number || index < 0 || index >= count) {
    const language::Names some(names.begin(), names.begin() + smaller(std::ssize(names), 20));
    fail("class_weight has the class ", key, "; expected an index from 0 to ", count - 1,
         some.empty() ? "" : ", or one of " + listed(some));
  }
  return index;
}

}  // namespace

std::vector<float> class_weights(const State& state) {
  if (state.graph.training.class_weight.empty()) return {};
  const std::vector<std::string>& names = state.language.classes;
  std::map<std::u32string, Index> named;
  for (Index index = 0; index < std::ssize(names); ++index) named.emplace(without_case(names[index]), index);
  // A single sigmoid tells two classes apart.
  std::vector<float> weights(larger(state.graph.nodes[state.graph.output].shape.back(), 2), 1);
  std::map<Index, std::string_view> keys;
  for (const auto& [key, weight] : state.graph.training.class_weight) {
    const auto found = named.find(without_case(key));
    const Index index = found != named.end() ? found->second : class_index(key, names, std::ssize(weights));
    if (!keys.emplace(index, key).second)
      fail("class_weight has ", keys[index], " and ", key, ", which are one class; name each as the data does");
    weights[index] = static_cast<float>(weight);
  }
  return weights;
}

}  // namespace headwise::runtime
