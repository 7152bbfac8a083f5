#include "models/language/layers.h"

namespace headwise::language {
namespace {

NodeId build_embedding(Wiring& wiring, const Arguments& arguments) {
  const Index vocabulary = arguments.required_size("input_dim");
  const Index width = arguments.required_size("output_dim");
  NodeId tokens = 0;
  if (!wiring.stream) {
    tokens = wiring.inputs.main(Use::tokens, width);
  } else if (wiring.has_encoder && !wiring.memory) {
    wiring.memory = wiring.stream;
    tokens = wiring.inputs.other(nullptr, "target", {free_length}, width);
  } else {
    arguments.error_at("", "Embedding reads token ids, so it must come first, or begin the decoder after an encoder");
  }
  if (const auto stated = arguments.size("input_length"); stated && !wiring.builder.fix_length(tokens, *stated)) {
    arguments.error_at("input_length", "input_length is ", *stated, ", but the input's shape is ",
                       to_string(wiring.builder.node(tokens).shape));
  }
  return wiring.builder.embedding(tokens, vocabulary, width, arguments.flag("mask_zero").value_or(false));
}

NodeId build_positions(Wiring& wiring, const Arguments& arguments) {
  const NodeId x = wiring.current(Use::sequence);
  check_stated_width(wiring, arguments, "d_model", x);
  const bool learned = arguments.choice("encoding_type", {{"sinusoidal"}, {"learnable", "learned"}}) == 1U;
  return wiring.builder.positions(x, {arguments.size("max_len").value_or(5000), learned});
}

NodeId build_layer_norm(Wiring& wiring, const Arguments& arguments) {
  const NodeId x = wiring.current(Use::features);
  check_stated_width(wiring, arguments, "normalized_shape", x);
  return wiring.builder.layer_norm(x, arguments.number("epsilon", 1e-30, 1).value_or(1e-5));
}

template <op::Activation Default>
NodeId build_dense(Wiring& wiring, const Arguments& arguments) {
  const Index units = arguments.required_size("units");
  const op::Activation function = activation_of(arguments, Default);
  if (units == 1 && function == op::Activation::softmax) {
    wiring.source.warn(arguments.location("units"), "the softmax of one unit is always 1; use sigmoid or linear");
  }
  const NodeId x = wiring.current(Use::features);
  check_stated_width(wiring, arguments, "in_features", x);
  return wiring.builder.dense(x, units, arguments.is_left_on("use_bias"), function);
}

NodeId build_dropout(Wiring& wiring, const Arguments& arguments) {
  const std::optional<double> rate = arguments.number("rate", 0, 1);
  if (!rate) arguments.error_at("rate", "Dropout needs rate");
  return wiring.builder.dropout(wiring.current(Use::features), rate.value_or(0));
}

NodeId build_activation(Wiring& wiring, const Arguments& arguments) {
  if (arguments.find("activation") == nullptr) arguments.error_at("activation", "Activation needs activation");
  return wiring.builder.activation(wiring.current(Use::features), activation_of(arguments, op::Activation::linear));
}

template <op::Pooling Kind>
NodeId build_pooling(Wiring& wiring, const Arguments& /*arguments*/) {
  return wiring.builder.pool(wiring.current(Use::sequence), Kind);
}

NodeId build_flatten(Wiring& wiring, const Arguments& /*arguments*/) {
  return wiring.builder.flatten(wiring.current(Use::features));
}

NodeId build_add(Wiring& wiring, const Arguments& /*arguments*/) {
  const NodeId x = wiring.current(Use::features);
  return wiring.builder.add(x, wiring.skipped.value_or(0));
}

/// Those of TransformerEncoder or TransformerDecoder, in positional order.
std::vector<Parameter> block_parameters(bool decoder) {
  std::vector<Parameter> parameters{{"num_heads", "nhead"},
                                    {"ff_dim", "d_ff", "dim_feedforward", "intermediate_dim"},
                                    {"dropout", "dropout_rate"},
                                    {"num_layers"},
                                    {"activation"},
                                    {"use_attention_mask"},
                                    {"d_model", "embed_dim"}};
  const Parameter causal{"causal", "use_causal_mask", "is_causal", "tgt_is_causal"};
  if (decoder) parameters.push_back(causal);
  parameters.insert(parameters.end(), {{"norm_first", "normalize_first"},
                                       {"key_dim", "head_dim"},
                                       {"any_heads"},
                                       decoder ? Parameter{"context"} : causal,
                                       {"layer_norm_eps", "layer_norm_epsilon", "epsilon", "eps"},
                                       {"batch_first"}});
  return parameters;
}

const std::vector<LayerKind>& layer_kinds() {
  static const std::vector<Parameter> dense{
      {"units", "out_features"}, {"activation"}, {"use_bias", "bias"}, {"in_features", "input_dim"}};
  static const std::vector<LayerKind> kinds{
      {{"MultiHeadAttention"},
       {{"num_heads", "nhead", "num_query_heads"},
        {"key_dim", "head_dim"},
        {"value_dim"},
        {"dropout", "dropout_rate"},
        {"use_bias", "bias"},
        {"mode"},
        {"embed_dim", "d_model"},
        {"batch_first"},
        {"causal", "use_causal_mask", "is_causal"},
        {"num_kv_heads", "num_key_value_heads"},
        {"window", "sliding_window"},
        {"rope"},
        {"context"},
        {"any_heads"},
        {"kdim"},
        {"vdim"},
        {"output_shape"}},
       build_attention},
      {{"TransformerEncoder"}, block_parameters(false), build_encoder},
      {{"TransformerDecoder"}, block_parameters(true), build_decoder},
      {{"Embedding"},
       {{"input_dim", "num_embeddings"}, {"output_dim", "embedding_dim"}, {"mask_zero"}, {"input_length"}},
       build_embedding},
      {{"PositionalEncoding"},
       {{"max_len", "max_length", "sequence_length"}, {"encoding_type"}, {"d_model"}},
       build_positions},
      {{"LayerNormalization", "LayerNorm"}, {{"epsilon", "eps"}, {"normalized_shape"}}, build_layer_norm},
      {{"Dense"}, dense, build_dense<op::Activation::linear>},
      {{"Output"}, dense, build_dense<op::Activation::softmax>},
      {{"Dropout"}, {{"rate", "p"}}, build_dropout},
      {{"Activation"}, {{"activation", "function"}}, build_activation},
      {{"GlobalAveragePooling1D"}, {}, build_pooling<op::Pooling::average>},
      {{"GlobalMaxPooling1D"}, {}, build_pooling<op::Pooling::max>},
      {{"Flatten"}, {}, build_flatten},
      {{"Add"}, {}, build_add},
  };
  return kinds;
}

}  // namespace

const LayerKind* find_layer_kind(std::string_view name) {
  for (const LayerKind& kind : layer_kinds()) {
    if (is_among(name, kind.names)) return &kind;
  }
  return nullptr;
}

Names layer_names() {
  return names_of(layer_kinds(), [](const LayerKind& kind) { return kind.names.front(); });
}

void check_stated_width(const Wiring& wiring, const Arguments& arguments, std::string_view name, NodeId x) {
  const Index width = wiring.builder.width_of(x);
  if (const auto stated = arguments.width(name); stated && *stated != width) {
    arguments.error_at(name, name, " is ", *stated, ", but the input's width is ", width);
  }
}

op::Activation activation_of(const Arguments& arguments, op::Activation otherwise) {
  if (arguments.is_none("activation")) return op::Activation::linear;  // As in Keras.
  const auto index = arguments.choice(
      "activation", {{"linear"}, {"relu"}, {"gelu"}, {"tanh"}, {"sigmoid"}, {"swish", "silu"}, {"softmax"}});
  return index ? static_cast<op::Activation>(*index) : otherwise;
}

}  // namespace headwise::language
