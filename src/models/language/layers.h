// The built-in layers: their parameters, and the primitives that each becomes.
#pragma once

#include "models/language/arguments.h"
#include "models/language/inputs.h"

namespace headwise::language {

/// Where the network has got to, as each layer sees it.
struct Wiring {
  Source& source;
  Builder& builder;
  Inputs& inputs;
  /// The latest value. Absent until a layer has read the main input.
  std::optional<NodeId> stream = {};
  /// What a bare Add() adds.
  std::optional<NodeId> skipped = {};
  bool has_encoder = false;
  /// The encoder's output, once the stream has moved on to the decoder's target.
  std::optional<NodeId> memory = {};

  NodeId current(Use use) { return stream ? *stream : stream.emplace(inputs.main(use)); }
};

struct LayerKind {
  /// Its name, then any other spellings.
  Parameter names;
  std::vector<Parameter> parameters;
  NodeId (*build)(Wiring& wiring, const Arguments& arguments);
};

/// Null if there is none.
[[nodiscard]] const LayerKind* find_layer_kind(std::string_view name);

[[nodiscard]] Names layer_names();

/// Throws unless the argument `name`, if given, is the width of `x`.
void check_stated_width(const Wiring& wiring, const Arguments& arguments, std::string_view name, NodeId x);

[[nodiscard]] op::Activation activation_of(const Arguments& arguments, op::Activation otherwise);

NodeId build_attention(Wiring& wiring, const Arguments& arguments);
NodeId build_encoder(Wiring& wiring, const Arguments& arguments);
NodeId build_decoder(Wiring& wiring, const Arguments& arguments);

}  // namespace headwise::language
