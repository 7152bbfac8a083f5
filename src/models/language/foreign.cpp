#include "models/language/foreign.h"

#include <algorithm>

namespace headwise::language {

const ForeignArguments* find_foreign(std::string_view owner, std::string_view name) {
  static const Names attention{"MultiHeadAttention"};
  static const Names blocks{"TransformerEncoder", "TransformerDecoder"};
  static const Names axis_readers{"GlobalAveragePooling1D", "GlobalMaxPooling1D", "Flatten"};
  // The first entry that fits counts.
  static const std::vector<ForeignArguments> table{
      {{}, {"name", "description", "device", "inplace", "verbose", "input_shape", "batch_input_shape"}},
      {{}, {"dtype"}, {"None", "float32", "torch.float32"}},
      {{}, {"trainable"}, {"true"}},
      {{}, {"seed"}, {"None"}, "--seed draws all random numbers"},
      {{}, {"kernel_initializer"}, {"glorot_uniform", "None"}},
      {{}, {"bias_initializer", "beta_initializer"}, {"zeros", "None"}},
      {{}, {"gamma_initializer"}, {"ones", "None"}},
      {{},
       {"kernel_regularizer", "bias_regularizer", "activity_regularizer", "embeddings_regularizer", "beta_regularizer",
        "gamma_regularizer"},
       {"None"},
       "the optimizer's weight_decay regularizes all weights"},
      {{},
       {"kernel_constraint", "bias_constraint", "embeddings_constraint", "beta_constraint", "gamma_constraint",
        "embeddings_initializer", "lora_rank", "lora_alpha", "quantization_config"},
       {"None"}},

      {attention, {"flash_attention", "need_weights", "average_attn_weights", "return_attention_scores"}},
      {attention, {"add_bias_kv", "add_zero_attn", "use_gate"}, {"false"}},
      {attention, {"attention_axes"}, {"None", "1"}},
      {attention,
       {"attention_mask", "attn_mask", "key_padding_mask", "query_mask", "key_mask", "value_mask"},
       {"None"},
       "causal, window and the Embedding's mask_zero hide keys"},
      {blocks, {"enable_nested_tensor", "mask_check"}},
      {blocks, {"bias", "use_bias"}, {"true"}},
      {blocks, {"memory_is_causal"}, {"false"}},
      {blocks, {"norm"}, {"None"}, "a LayerNormalization() may follow this layer"},
      {{"Embedding"}, {"norm_type"}},
      {{"Embedding"}, {"padding_idx"}, {"None"}, "mask_zero=true hides the id 0"},
      {{"Embedding"}, {"max_norm", "weights"}, {"None"}},
      {{"Embedding"}, {"scale_grad_by_freq", "sparse", "freeze"}, {"false"}},
      {{"PositionalEncoding"}, {"max_wavelength"}, {"10000"}},
      {{"PositionalEncoding"}, {"dropout"}, {"0"}, "a Dropout may follow this layer"},
      {{"LayerNormalization"}, {"center", "scale", "elementwise_affine", "bias"}, {"true"}},
      {{"LayerNormalization"}, {"rms_scaling"}, {"false"}},
      {{"LayerNormalization", "loss"}, {"axis"}, {"-1"}},
      {{"Dropout"}, {"noise_shape"}, {"None"}},
      {axis_readers, {"data_format"}, {"None", "channels_last"}},
      {axis_readers, {"keepdims"}, {"false"}},
      {{"Flatten"}, {"start_dim"}, {"1"}},
      {{"Flatten"}, {"end_dim"}, {"-1"}},
      {{"activation"}, {"axis", "dim"}, {"-1"}},
      {{"activation"}, {"approximate"}, {"false", "none"}},
      {{"activation"}, {"negative_slope", "threshold"}, {"0"}},
      {{"activation"}, {"max_value"}, {"None"}},

      {{"loss"}, {"reduction"}, {"mean", "sum_over_batch_size", "auto"}},
      {{"loss"}, {"label_smoothing"}, {"0"}},
      {{"loss"}, {"ignore_class", "weight", "pos_weight", "size_average", "reduce"}, {"None"}},
      {{"loss"}, {"ignore_index"}, {"-100"}, "the Embedding's mask_zero hides padding from the loss"},
      {{"optimizer"}, {"foreach", "fused", "capturable", "differentiable", "ema_momentum", "ema_overwrite_frequency"}},
      {{"optimizer"}, {"amsgrad", "nesterov", "maximize", "use_ema"}, {"false"}},
      {{"optimizer"}, {"dampening", "decay"}, {"0"}},
      {{"optimizer"}, {"loss_scale_factor"}, {"None"}},
      {{"optimizer", "train"}, {"clipnorm", "clipvalue"}, {"None"}, "global_clipnorm limits the whole gradient's norm"},
      {{"optimizer", "train"}, {"gradient_accumulation_steps"}, {"None", "1"}, "a larger batch_size does that"},
      {{"train"}, {"search_method", "validation_batch_size", "num_workers", "workers", "pin_memory"}},
      {{"train"}, {"shuffle"}, {"true"}, "Model.train takes shuffle=False in Python"},
      {{"train"}, {"drop_last", "mixed_precision"}, {"false"}},
      {{"train"}, {"sample_weight", "callbacks", "steps_per_epoch", "validation_steps", "validation_data"}, {"None"}},
      {{"train"}, {"initial_epoch"}, {"0"}},
      {{"train"}, {"validation_freq"}, {"1"}},
      {{"execution"}, {"devices", "gpus", "backend", "threads", "num_threads", "workers", "num_workers"}},
      {{"network"}, {"version", "author", "framework", "backend"}},
  };
  const auto found = std::ranges::find_if(table, [&](const ForeignArguments& entry) {
    return (entry.owners.empty() || is_among(owner, entry.owners)) && is_among(name, entry.names);
  });
  return found == table.end() ? nullptr : &*found;
}

}  // namespace headwise::language
