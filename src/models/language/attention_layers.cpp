// MultiHeadAttention, TransformerEncoder and TransformerDecoder.
#include "headwise/attention.h"
#include "models/language/layers.h"

namespace headwise::language {
namespace {

/// The heads of any of the three layers. Sizes mean what they mean in Keras: key_dim is for one head.
op::Attention choose_heads(const Builder& builder, const Arguments& arguments, NodeId x, Index heads) {
  const Index width = builder.width_of(x);
  const std::optional<Index> key_dim = arguments.size("key_dim", max_head_size);
  const bool lifted = arguments.flag("any_heads").value_or(false) && key_dim;
  if (width % heads != 0 && !lifted && builder.node(x).shape.size() == 2) {
    arguments.error_at("num_heads", "num_heads is ", heads, ", which does not divide the width ", width,
                       "; change it, or give a key_dim with any_heads=true");
  }
  if (!key_dim && width / heads > max_head_size) {
    arguments.error_at("num_heads", "each head would have size ", width / heads, "; the limit is ", max_head_size);
  }
  const Index size = key_dim.value_or(width / heads);
  return {heads, heads, size, size};
}

/// A context or target as a sequence of vectors.
NodeId other_sequence(Wiring& wiring, const Arguments& arguments, const std::string& implicit_name,
                      const Shape& implicit_shape) {
  const NodeId input = wiring.inputs.other(arguments.find("context"), implicit_name, implicit_shape);
  return wiring.builder.holds_tokens(input) ? wiring.builder.embed_like_main_input(input) : input;
}

/// The input that a sequence's positions come from.
NodeId origin_of(const Builder& builder, NodeId x) {
  while (!builder.node(x).inputs.empty()) x = builder.node(x).inputs[0];
  return x;
}

/// The Embedding decides whether padding is hidden, so use_attention_mask can only agree with it or not.
void check_stated_mask(const Wiring& wiring, const Arguments& arguments, NodeId x) {
  const bool is_masked = wiring.builder.node(x).padding.has_value();
  if (arguments.flag("use_attention_mask").value_or(is_masked) == is_masked) return;
  if (wiring.builder.holds_tokens(origin_of(wiring.builder, x))) {
    arguments.error_at("use_attention_mask", "use_attention_mask differs from the Embedding's mask_zero, which is ",
                       is_masked ? "true" : "false", " and decides whether padding is hidden; make them agree");
  }
  wiring.source.warn(arguments.location("use_attention_mask"),
                     "use_attention_mask is ignored: only token ids have padding to hide");
}

/// A stack of blocks, wired as PyTorch's nn.TransformerEncoderLayer and nn.TransformerDecoderLayer are.
NodeId build_blocks(Wiring& wiring, const Arguments& arguments, NodeId x, bool causal, std::optional<NodeId> memory) {
  Builder& builder = wiring.builder;
  check_stated_width(wiring, arguments, "d_model", x);
  const Index width = builder.width_of(x);
  const Index inner_width = arguments.size("ff_dim").value_or(4 * width);
  const op::Activation function = activation_of(arguments, op::Activation::relu);
  const bool norm_first = arguments.flag("norm_first").value_or(false);
  const double epsilon = arguments.number("layer_norm_eps", 1e-30, 1).value_or(1e-5);
  if (!arguments.flag("batch_first").value_or(true)) builder.graph().batch_first = false;
  op::Attention cross = choose_heads(builder, arguments, x, arguments.size("num_heads").value_or(8));
  cross.dropout = arguments.amount("dropout", 1).value_or(0.1);
  op::Attention self = cross;
  self.causal = causal;
  check_stated_mask(wiring, arguments, x);

  const auto drop = [&](NodeId value) { return cross.dropout > 0 ? builder.dropout(value, cross.dropout) : value; };
  const auto residual = [&](const auto& sublayer) {
    x = builder.add(drop(sublayer(norm_first ? builder.layer_norm(x, epsilon) : x)), x);
    if (!norm_first) x = builder.layer_norm(x, epsilon);
  };
  for (Index left = arguments.size("num_layers", max_layers).value_or(1); left > 0; --left) {
    builder.begin_block();
    residual([&](NodeId input) { return builder.attention(input, std::nullopt, self); });
    if (memory) residual([&](NodeId input) { return builder.attention(input, memory, cross); });
    residual([&](NodeId input) {
      return builder.dense(drop(builder.dense(input, inner_width, true, function)), width, true,
                           op::Activation::linear);
    });
  }
  return x;
}

}  // namespace

NodeId build_attention(Wiring& wiring, const Arguments& arguments) {
  const NodeId x = wiring.current(Use::sequence);
  check_stated_width(wiring, arguments, "embed_dim", x);
  check_stated_width(wiring, arguments, "output_shape", x);
  op::Attention attention = choose_heads(wiring.builder, arguments, x, arguments.required_size("num_heads"));
  if (arguments.find("key_dim") == nullptr)
    wiring.source.note(arguments.location("key_dim"), "key_dim is width / num_heads = ", attention.key_dim);
  attention.value_dim = arguments.size("value_dim", max_head_size).value_or(attention.key_dim);
  attention.kv_heads = arguments.size("num_kv_heads").value_or(attention.heads);
  attention.dropout = arguments.amount("dropout", 1).value_or(0);
  attention.use_bias = arguments.is_left_on("use_bias");
  attention.causal = arguments.flag("causal").value_or(false);
  attention.rope = arguments.flag("rope").value_or(false);
  attention.window = arguments.size("window");
  if (attention.heads % attention.kv_heads != 0) {
    arguments.error_at("num_kv_heads", "num_kv_heads is ", attention.kv_heads, "; expected a divisor of num_heads, ",
                       attention.heads);
  }
  if (attention.rope && attention.key_dim % 2 != 0)
    arguments.error_at("rope", "rope needs an even key_dim, not ", attention.key_dim);
  if (!arguments.flag("batch_first").value_or(true)) wiring.builder.graph().batch_first = false;

  const bool names_a_context = arguments.find("context") != nullptr;
  const bool crosses = arguments.choice("mode", {{"self"}, {"cross"}}).value_or(names_a_context ? 1 : 0) == 1;
  if (!crosses && names_a_context) arguments.error_at("context", "context is given, but mode is self");
  std::optional<NodeId> context;
  if (crosses && wiring.memory && !names_a_context) {
    context = wiring.memory;
  } else if (crosses) {
    const Index width = arguments.size("kdim").value_or(wiring.builder.width_of(x));
    context = other_sequence(wiring, arguments, "context", {free_length, width});
  }
  for (const char* name : {"kdim", "vdim"}) check_stated_width(wiring, arguments, name, context.value_or(x));
  return wiring.builder.attention(x, context, attention);
}

NodeId build_encoder(Wiring& wiring, const Arguments& arguments) {
  wiring.has_encoder = true;
  return build_blocks(wiring, arguments, wiring.current(Use::sequence), arguments.flag("causal").value_or(false),
                      std::nullopt);
}

NodeId build_decoder(Wiring& wiring, const Arguments& arguments) {
  NodeId x = wiring.current(Use::sequence);
  if (wiring.has_encoder && !wiring.memory) {
    wiring.memory = x;
    const Shape like_main =
        wiring.builder.holds_tokens(0) ? Shape{free_length} : Shape{free_length, wiring.builder.width_of(x)};
    x = other_sequence(wiring, arguments, "target", like_main);
  } else if (const Value* named = arguments.find("context")) {
    const std::string& target = wiring.builder.node(origin_of(wiring.builder, x)).name;
    if (!wiring.memory) {
      wiring.source.error(named->at,
                          "context names the target of a decoder after an encoder, and there is no encoder; ",
                          "MultiHeadAttention(context=...) attends to another input");
    }
    if (named->text != target) wiring.source.error(named->at, "the decoder's target is ", target, " already");
  }
  // PyTorch would then look at the mask that it is called with.
  if (arguments.is_none("causal"))
    arguments.error_at("causal", "a decoder's causal cannot be None; make it true or false");
  return build_blocks(wiring, arguments, x, arguments.flag("causal").value_or(true), wiring.memory);
}

}  // namespace headwise::language
