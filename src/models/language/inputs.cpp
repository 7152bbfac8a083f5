#include "models/language/inputs.h"

#include <algorithm>
#include <array>

#include "models/language/arguments.h"
#include "models/language/limits.h"

namespace headwise::language {

Inputs::Inputs(Source& source, Builder& builder, const Value& section) : source_(source), builder_(builder) {
  const bool several = std::ranges::any_of(
      section.parts, [](const Value& part) { return part.kind == Value::Kind::list || !part.key.empty(); });
  if (!several) {
    declare("x", section);
    return;
  }
  for (const Value& part : section.parts) {
    const std::size_t index = declared_.size();
    const std::string by_position = index < 2 ? std::array{"x", "context"}.at(index) : concatenate("context_", index);
    declare(part.key.empty() ? by_position : std::string(part.key), part);
  }
}

void Inputs::declare(const std::string& name, const Value& shape) {
  if (declared_.size() == max_inputs)
    source_.error(shape.at, "there are more than the limit of ", max_inputs, " inputs");
  if (name == "y") source_.error(shape.key_at, "an input cannot be called y, which names the labels");
  if (std::ranges::find(declared_, name, &Declared::name) != declared_.end())
    source_.error(shape.at, "the input ", name, " is given twice");
  Declared input{name, {}, shape.at};
  for (const Value& size : shape.kind == Value::Kind::list ? shape.parts : std::vector{shape}) {
    input.shape.push_back(size.kind == Value::Kind::none ? free_length : as_size(source_, size, "an input's size"));
  }
  if (input.shape.empty() || input.shape.size() > max_axes)
    source_.error(shape.at, "expected a shape with 1 to ", max_axes, " axes");
  declared_.push_back(std::move(input));
}

/// The node of a declared input. Its first use makes it, and decides what its shape means.
NodeId Inputs::resolve(std::size_t index, Use use, Index width) {
  Declared& input = declared_[index];
  if (input.node) return *input.node;
  Shape shape = input.shape;
  // A leading None is the batch if the layer has no use for that axis.
  if (shape[0] == free_length && shape.size() > (use == Use::sequence ? 2U : 1U)) shape.erase(shape.begin());
  if (std::find(shape.begin() + 1, shape.end(), free_length) != shape.end()) {
    source_.error(input.at, "only the batch and the length can be None");
  }
  if (use == Use::tokens && shape.size() == 2 && shape[1] == width) {
    source_.warn(input.at, "an Embedding reads ", input.name, ", so it holds token ids of shape ",
                 to_string(Shape{shape[0]}));
    shape.pop_back();
  }
  if (use == Use::tokens && shape.size() != 1) {
    source_.error(input.at, "an Embedding reads ", input.name, ", so expected the shape (length,), not ",
                  to_string(shape));
  }
  return input.node.emplace(builder_.input(input.name, shape, use == Use::tokens));
}

NodeId Inputs::other(const Value* named, const std::string& implicit_name, const Shape& implicit_shape,
                     std::optional<Index> embedding_width) {
  if (named == nullptr && declared_.size() == 1) {
    declared_.push_back(
        {declared_[0].name == implicit_name ? implicit_name + "_2" : implicit_name, implicit_shape, declared_[0].at});
  }
  std::size_t index = 1;
  if (named != nullptr) {
    index = std::ranges::find(declared_, named->text, &Declared::name) - declared_.begin();
    if (index == declared_.size()) {
      const Names names = names_of(declared_, &Declared::name);
      source_.error(named->at, "there is no input of this name; the inputs are ", listed(names),
                    suggestion(named->text, names));
    }
  }
  // Beside a main input of token ids, (None, 40) is a batch of 40 ids as well, unless 40 is the width.
  const Shape& shape = declared_[index].shape;
  const bool batch_of_ids = builder_.holds_tokens(0) && shape.size() == 2 && shape[0] == free_length &&
                            declared_[0].shape.size() == 2 && declared_[0].shape[0] == free_length &&
                            shape[1] != builder_.node(1).shape.back();
  const bool tokens = embedding_width || shape.size() == 1 || batch_of_ids;
  return resolve(index, tokens ? Use::tokens : Use::sequence, embedding_width.value_or(0));
}

void Inputs::warn_of_unused() const {
  for (const Declared& input : declared_) {
    if (!input.node) source_.warn(input.at, "no layer reads the input ", input.name);
  }
}

}  // namespace headwise::language
