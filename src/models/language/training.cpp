#include "models/language/training.h"

namespace headwise::language {
namespace {

/// A call may be written inside a string.
Value unquoted(Source& source, Expander& expander, const Value& value) {
  const bool is_call = value.kind == Value::Kind::string && value.text.find('(') != std::string_view::npos;
  return is_call ? expander.evaluate(parse_string(source, value)) : value;
}

void read_learning_rate(Source& source, Expander& expander, const Arguments& arguments, Optimizer& optimizer) {
  constexpr double max_rate = 1e3;
  const Value* given = arguments.find("learning_rate");
  if (given == nullptr) return;
  const Value schedule = unquoted(source, expander, *given);
  if (schedule.kind != Value::Kind::call) {
    optimizer.learning_rate = arguments.number("learning_rate", 0, max_rate).value_or(0);
    return;
  }
  (void)choose(source, schedule, "the schedule", {{"ExponentialDecay"}});
  const Arguments decay(source, schedule, "schedule",
                        {{"initial_learning_rate", "initial_lr"}, {"decay_steps"}, {"decay_rate"}, {"staircase"}});
  const std::optional<double> first = decay.number("initial_learning_rate", 0, max_rate);
  const std::optional<double> rate = decay.number("decay_rate", 0, 1);
  if (!first || !rate)
    source.error(schedule.at, "ExponentialDecay needs initial_learning_rate, decay_steps and decay_rate");
  optimizer.learning_rate = first.value_or(0);
  optimizer.decay = {decay.required_size("decay_steps", Index{1} << 40), rate.value_or(1),
                     decay.flag("staircase").value_or(false)};
}

constexpr double nearly_one = 0.999999;

/// PyTorch gives both in one pair.
void read_betas(const Source& source, const Arguments& arguments, Optimizer& optimizer) {
  optimizer.beta_1 = arguments.number("beta_1", 0, nearly_one).value_or(optimizer.beta_1);
  optimizer.beta_2 = arguments.number("beta_2", 0, nearly_one).value_or(optimizer.beta_2);
  const Value* pair = arguments.find("betas");
  if (pair == nullptr) return;
  if (arguments.find("beta_1") != nullptr || arguments.find("beta_2") != nullptr)
    source.error(pair->at, "betas gives beta_1 and beta_2, so one of them is given twice");
  if (pair->kind != Value::Kind::list || pair->parts.size() != 2)
    source.error(pair->at, "expected two numbers, such as betas=(0.9, 0.999)");
  optimizer.beta_1 = as_number(source, pair->parts[0], "beta_1", 0, nearly_one);
  optimizer.beta_2 = as_number(source, pair->parts[1], "beta_2", 0, nearly_one);
}

/// Keras gives the limit of the gradient's norm to the optimizer, so either section may have it.
void read_gradient_clip(const Arguments& arguments, std::string_view name, Training& training) {
  const std::optional<double> limit = arguments.number(name, 1e-30, 1e30);
  if (!limit) return;
  if (training.gradient_clip.value_or(*limit) != *limit)
    arguments.error_at(name, name, " differs from the optimizer's global_clipnorm; keep one of them");
  training.gradient_clip = limit;
}

void read_optimizer(Source& source, Expander& expander, const Value& section, Training& training) {
  const Value call = unquoted(source, expander, section);
  Optimizer& optimizer = training.optimizer;
  optimizer.kind = static_cast<Optimizer::Kind>(choose(source, call, "the optimizer", {{"Adam"}, {"AdamW"}, {"SGD"}}));
  std::vector<Parameter> parameters{{"learning_rate", "lr"},    {"beta_1"},         {"beta_2"},
                                    {"epsilon", "eps"},         {"weight_decay"},   {"betas"},
                                    {"decoupled_weight_decay"}, {"global_clipnorm"}};
  if (optimizer.kind == Optimizer::Kind::sgd) {
    parameters = {{"learning_rate", "lr"}, {"momentum"}, {"weight_decay"}, {"global_clipnorm"}};
    optimizer.learning_rate = 0.01;
  }
  const Arguments arguments(source, call, "optimizer", parameters);
  read_learning_rate(source, expander, arguments, optimizer);
  read_betas(source, arguments, optimizer);
  read_gradient_clip(arguments, "global_clipnorm", training);
  optimizer.epsilon = arguments.number("epsilon", 1e-30, 1).value_or(optimizer.epsilon);
  optimizer.momentum = arguments.number("momentum", 0, nearly_one).value_or(0);
  optimizer.weight_decay =
      arguments.amount("weight_decay", 1).value_or(optimizer.kind == Optimizer::Kind::adamw ? 0.01 : 0);
  if (const auto decoupled = arguments.flag("decoupled_weight_decay"))
    optimizer.kind = *decoupled ? Optimizer::Kind::adamw : Optimizer::Kind::adam;
}

Loss default_loss(const Node& output) {
  if (output.applies(Activation::softmax)) return Loss::sparse_categorical_crossentropy;
  return output.applies(Activation::sigmoid) ? Loss::binary_crossentropy : Loss::mean_squared_error;
}

Loss read_loss(Source& source, const Value& call, const Graph& graph) {
  const std::vector<Parameter> losses{{"sparse_categorical_crossentropy"},
                                      {"categorical_crossentropy"},
                                      {"binary_crossentropy"},
                                      {"mean_squared_error", "mse"}};
  const auto loss = static_cast<Loss>(choose(source, call, "the loss", losses));
  std::vector<Parameter> parameters;
  if (loss != Loss::mean_squared_error) parameters.push_back({"from_logits"});
  const Arguments arguments(source, call, "loss", parameters);
  // The last activation decides that, so the argument can only agree with it or not.
  if (const auto from_logits = arguments.flag("from_logits"); from_logits == graph.gives_probabilities()) {
    arguments.error_at(
        "from_logits",
        graph.gives_probabilities()
            ? "from_logits is true, but the network ends in a softmax or sigmoid; make that activation linear"
            : "from_logits is false, but the network ends in no softmax or sigmoid; add one",
        ", or leave from_logits out");
  }
  return loss;
}

void read_class_weight(const Source& source, const Value& map, Training& training) {
  constexpr std::string_view expected =
      R"(expected a weight for each class, such as class_weight: {0: 1, spam: 5, "very good": 2})";
  if (training.loss == Loss::mean_squared_error)
    source.error(map.key_at, "class_weight needs a cross-entropy, since the mean squared error has no classes");
  if (map.kind != Value::Kind::map) source.error(map.at, expected);
  for (const Value& entry : map.parts) {
    if (entry.key.empty()) source.error(entry.at, expected);
    if (!training.class_weight.emplace(entry.key, as_number(source, entry, "the weight", 0, max_class_weight)).second)
      source.error(entry.key_at, "the class ", entry.key, " is given twice");
  }
}

void read_schedule(Source& source, const Value& section, Training& training) {
  if (section.kind != Value::Kind::map) source.error(section.at, "expected train { epochs: 5 ... }");
  const Arguments arguments(source, section, "train",
                            {{"epochs", "num_epochs", "max_epochs"},
                             {"batch_size"},
                             {"validation_split"},
                             {"gradient_clip", "global_clipnorm", "max_norm", "max_grad_norm"},
                             {"early_stopping"},
                             {"restore_best_weights"},
                             {"class_weight"}});
  training.epochs = arguments.size("epochs").value_or(training.epochs);
  training.batch_size = arguments.size("batch_size").value_or(training.batch_size);
  training.validation_split = arguments.number("validation_split", 0, 0.99).value_or(0);
  read_gradient_clip(arguments, "gradient_clip", training);
  training.restore_best_weights = arguments.flag("restore_best_weights").value_or(false);
  if (const Value* weights = arguments.find("class_weight")) read_class_weight(source, *weights, training);
  const Value* stopping = arguments.find("early_stopping");
  if (stopping == nullptr || stopping->kind != Value::Kind::boolean) {
    training.early_stopping = arguments.size("early_stopping");
  } else if (stopping->number != 0) {
    training.early_stopping = 3;
  }
}

}  // namespace

Training read_training(Source& source, Expander& expander, const Arguments& sections, const Graph& graph) {
  Training training;
  training.loss = default_loss(graph.nodes[graph.output]);
  if (const Value* section = sections.find("loss"))
    training.loss = read_loss(source, unquoted(source, expander, *section), graph);
  if (const Value* section = sections.find("optimizer")) read_optimizer(source, expander, *section, training);
  if (const Value* section = sections.find("train")) read_schedule(source, *section, training);
  if (const Value* section = sections.find("execution")) {
    if (section->kind == Value::Kind::map) (void)Arguments(source, *section, "execution", {{"device"}});
    source.warn(section->key_at, section->key, " is ignored: models run on the CPU");
  }
  if (const Value* section = sections.find("metrics")) {
    for (const Value& metric :
         section->is_text() || section->kind == Value::Kind::call ? std::vector{*section} : section->parts) {
      const std::string_view name = metric.key.empty() ? metric.text : metric.key;
      if (!is_among(name, {"accuracy", "acc", "loss"})) {
        source.warn(metric.at, "this metric is ignored: only loss and accuracy are measured");
      } else if (metric.kind == Value::Kind::call) {
        (void)Arguments(source, metric, "metric", {});
      }
    }
  }
  return training;
}

}  // namespace headwise::language
