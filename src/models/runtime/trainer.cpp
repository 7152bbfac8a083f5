// Epochs and steps. Every random choice is a function of the seed and of how far training has come, so a saved model
// needs no generator's state to go on exactly as it would have.
#include "models/runtime/trainer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>
#include <utility>

#include "engine/core/fail.h"
#include "engine/core/scratch.h"
#include "engine/layer/random.h"
#include "models/language/limits.h"
#include "models/runtime/inference.h"
#include "models/runtime/model_file.h"

namespace headwise::runtime {
namespace {

constexpr Index max_accumulators = 16;
constexpr Index max_accumulator_floats = Index{32} << 20;

void shuffle(std::vector<Index>& samples, std::uint64_t seed) {
  Random random(seed);
  for (Index last = std::ssize(samples) - 1; last > 0; --last)
    std::swap(samples[last], samples[random.below(last + 1)]);
}

/// Moves a share of `samples` to the result. It is drawn at random, since files are often sorted by label, and is the
/// same for every seed, so that runs can be compared.
std::vector<Index> hold_out(std::vector<Index>& samples, double share) {
  if (share == 0) return {};
  const Index count = std::ssize(samples);
  if (count < 2) fail("the data has one sample, which validation_split cannot split");
  shuffle(samples, 0);
  const Index kept = count - clamped(std::llround(share * static_cast<double>(count)), 1, count - 1);
  std::vector<Index> held(samples.begin() + kept, samples.end());
  samples.resize(kept);
  std::ranges::sort(samples);
  return held;
}

/// Follows a run's epochs, to find the best one and to stop early.
class Patience {
 public:
  explicit Patience(const State& state) : state_(state), seen_(state.history.run_start) {}

  bool has_run_out() {
    catch_up();
    const std::optional<Index> limit = state_.graph.training.early_stopping;
    return limit && waited_ >= *limit;
  }

  /// From 1. It is the run's first until another has a lower loss.
  Index best_epoch() {
    catch_up();
    return larger(seen_ - waited_, state_.history.run_start + 1);
  }

 private:
  void catch_up() {
    for (; seen_ < std::ssize(state_.history.epochs); ++seen_) {
      const Epoch& epoch = state_.history.epochs[seen_];
      const double loss = epoch.validation.value_or(epoch.training).loss;
      waited_ = loss < best_ ? 0 : waited_ + 1;
      best_ = std::min(best_, loss);
    }
  }

  const State& state_;
  Index seen_, waited_ = 0;
  double best_ = INFINITY;
};

void swap_with_set_aside(State& state) {
  std::swap_ranges(state.weights.data(), state.weights.data() + state.layout.size(), state.set_aside.data());
}

void set_weights_aside(State& state) {
  if (state.set_aside.empty()) state.set_aside = Buffer<float>::zeros(state.layout.size());
  std::copy_n(state.weights.data(), state.layout.size(), state.set_aside.data());
}

/// As in Keras, the optimizer keeps the state of the last epoch.
void restore_best_weights(State& state) {
  if (state.is_restored || state.set_aside.empty()) return;
  swap_with_set_aside(state);
  state.is_restored = true;
}

/// Takes steps. After the first it allocates only for a batch with many more positions than any before.
class Trainer {
 public:
  Trainer(State& state, const Workload& workload, Index batch_size, const Context& context)
      : state_(state),
        workload_(workload),
        batch_size_(batch_size),
        class_weights_(class_weights(state)),
        micro_batches_(workload, Mode::differentiate),
        accumulators_(choose_accumulators(micro_batches_.usual_count_in_a_batch(batch_size))),
        parallel_(workload, Mode::differentiate, micro_batches_.capacity_for_batches(batch_size), accumulators_,
                  static_cast<double>((state.graph.training.restore_best_weights ? 5 : 4) * state.layout.size() +
                                      accumulators_ * state.layout.dense_size()) *
                      sizeof(float),
                  context),
        gradients_(state, accumulators_),
        totals_(accumulators_),
        // An update that stopped half way would leave weights that belong to no step.
        uninterrupted_{.executor = context.executor, .threads = context.threads} {
    state.moments.prepare(state.graph.training.optimizer, state.layout.size());
    boundaries_.reserve(batch_size + 1);
  }

  layers::LossTotals step(std::span<const Index> batch) {
    micro_batches_.cut_batch(batch, batch_size_, boundaries_);
    const Index micro_batches = std::ssize(boundaries_) - 1;
    const Index accumulators = smaller(micro_batches, accumulators_);
    const float weight = 1 / static_cast<float>(larger(scored_rows(batch), 1));
    const std::uint64_t seed = mix_bits(mix_bits(~state_.seed) + state_.moments.steps);
    gradients_.clear_tables(boundaries_.back().position);
    parallel_.run(accumulators, [&](Index accumulator, Pass& pass, Team& team) {
      layers::LossTotals totals;
      for (Index micro_batch = accumulator; micro_batch < micro_batches; micro_batch += accumulators) {
        pass.forward({samples_between(batch, &boundaries_[micro_batch]), mix_bits(seed + micro_batch)}, team);
        totals += pass.score(weight, team, class_weights_.empty() ? nullptr : class_weights_.data());
        const GradientSink sink{gradients_, accumulator, micro_batch != accumulator, boundaries_[micro_batch].position};
        pass.backward(&sink, team);
      }
      totals_[accumulator] = totals;
    });
    layers::LossTotals total;
    for (Index accumulator = 0; accumulator < accumulators; ++accumulator) total += totals_[accumulator];
    apply(gradients_.join(accumulators, parallel_.team()), total.loss);
    return total;
  }

 private:
  [[nodiscard]] Index choose_accumulators(Index micro_batches) const {
    const Index affordable =
        clamped(max_accumulator_floats / larger(state_.layout.dense_size(), 1), 1, max_accumulators);
    return smaller(micro_batches, static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(affordable))));
  }

  [[nodiscard]] Index scored_rows(std::span<const Index> batch) const {
    Index rows = std::ssize(batch) * rows_of(state_, workload_.samples, state_.graph.output);
    if (const Column* padding = output_padding(state_, workload_.samples)) {
      for (const Index sample : batch) {
        const std::span<const std::int32_t> ids = padding->ids_of(sample);
        rows -= padding->size - std::ssize(ids) + std::ranges::count(ids, 0);
      }
    }
    return rows;
  }

  void apply(double norm, double loss) {
    if (!std::isfinite(norm) || !std::isfinite(loss)) {
      fail<std::runtime_error>("training diverged at step ", state_.moments.steps + 1, ": the ",
                               std::isfinite(loss) ? "gradient" : "loss",
                               " is not finite. Lower the learning rate, set gradient_clip, or scale the data down");
    }
    const language::Training& training = state_.graph.training;
    const double scale = training.gradient_clip ? std::min(*training.gradient_clip / (norm + 1e-6), 1.0) : 1;
    Team team(uninterrupted_);
    layers::update(training.optimizer, state_.moments, state_.weights.data(), gradients_.total(), state_.layout.size(),
                   scale, team);
  }

  State& state_;
  const Workload& workload_;
  Index batch_size_;
  std::vector<float> class_weights_;
  MicroBatches micro_batches_;
  std::vector<Boundary> boundaries_;
  Index accumulators_;
  DataParallel parallel_;
  BatchGradients gradients_;
  std::vector<layers::LossTotals> totals_;
  Context uninterrupted_;
  KeepAllScratch keep_scratch_;
};

void plan_run(State& state, const TrainOptions& options, const RunData& data) {
  History& history = state.history;
  const bool goes_on = options.resume && history.run_end > 0;
  if (goes_on && history.run_data && history.run_data->checksum != data.checksum) {
    const std::string before = history.run_data->name == data.name ? "in a file of that name" : history.run_data->name;
    fail("cannot resume on ", data.name.empty() ? "this data" : data.name, ": the run was on other data",
         history.run_data->name.empty() ? "" : ", " + before, ". Give that data, or train without resuming");
  }
  if (!goes_on || !history.run_data) history.run_data = data;
  if (!goes_on) history.run_start = std::ssize(history.epochs);
  if (!goes_on || options.epochs) {
    const Index goal = history.run_start + options.epochs.value_or(state.graph.training.epochs);
    history.run_end = larger(goal, std::ssize(history.epochs));
  }
}

Samples checked_validation(const State& state, const Dataset& data, const Context& context) {
  try {
    return {state, data, Labels::required, context};
  } catch (const InvalidArgument& error) {
    fail("in the validation data, ", error.what());
  }
}

void run_epochs(State& state, const TrainingData& data, const TrainOptions& options, const Context& context) {
  const Samples samples(state, data.training, Labels::required, context);
  const Samples apart = data.validation ? checked_validation(state, *data.validation, context) : Samples();
  plan_run(state, options, {data.name, samples.checksum(context)});
  std::vector<Index> chosen = first_indices(samples.count);
  const std::vector<Index> held =
      data.validation ? first_indices(apart.count) : hold_out(chosen, state.graph.training.validation_split);
  const Workload workload(state, samples, context);
  const Workload validation_workload(state, data.validation ? apart : samples, context);
  std::optional<SampleLoop> validation;
  if (!held.empty()) validation.emplace(validation_workload, Mode::score, held, 0, context);
  const Index count = std::ssize(chosen);
  const Index batch_size = smaller(state.graph.training.batch_size, count);
  const Index steps = ceil_div(count, batch_size);
  Trainer trainer(state, workload, batch_size, context);

  Patience patience(state);
  History& history = state.history;
  const auto goes_on = [&] { return std::ssize(history.epochs) < history.run_end && !patience.has_run_out(); };
  if (goes_on()) {
    if (std::exchange(state.is_restored, false) && options.resume) swap_with_set_aside(state);
  } else {  // It was resumed with no epoch left to run, but its goal may have changed.
    restore_best_weights(state);
    if (options.checkpoint) save_model(state, *options.checkpoint, context);
  }
  while (goes_on()) {
    const Index number = std::ssize(history.epochs) + 1;
    std::vector<Index> order = chosen;
    if (options.shuffle) shuffle(order, mix_bits(state.seed) + number);
    layers::LossTotals total;
    for (Index step = 0; step < steps; ++step) {
      const Range batch{step * batch_size, smaller((step + 1) * batch_size, count)};
      const layers::LossTotals totals = trainer.step(std::span(order).subspan(batch.begin, batch.size()));
      total += totals;
      const double loss = totals.loss / static_cast<double>(larger(totals.rows, 1));
      if (options.on_step) options.on_step({number, history.run_end, step + 1, steps, loss});
    }
    const Epoch epoch{metrics_of(state.graph, total),
                      validation ? std::optional(metrics_of(state.graph, score(*validation))) : std::nullopt};
    history.epochs.push_back(epoch);
    if (state.graph.training.restore_best_weights && patience.best_epoch() == number) set_weights_aside(state);
    if (!goes_on()) restore_best_weights(state);
    if (options.checkpoint) save_model(state, *options.checkpoint, context);
    if (options.on_epoch) options.on_epoch(epoch);
  }
}

}  // namespace

std::optional<Index> restored_epoch(const State& state) {
  return state.is_restored ? std::optional(Patience(state).best_epoch()) : std::nullopt;
}

bool has_unfinished_run(const State& state) {
  return std::ssize(state.history.epochs) < state.history.run_end && !Patience(state).has_run_out();
}

void train(State& state, const TrainingData& data, const TrainOptions& options, const Context& context) {
  if (state.is_training) fail("the model is being trained already");
  if (state.graph.weights.empty()) fail("the network ", state.graph.name, " has no weights to train");
  if (options.epochs && (*options.epochs < 1 || *options.epochs > language::max_size)) {
    fail("epochs is ", *options.epochs, "; expected 1 to ", language::max_size);
  }
  if (options.checkpoint) check_can_save(*options.checkpoint);
  state.is_training = true;
  const std::unique_ptr<State, void (*)(State*)> at_exit(&state, [](State* trained) { trained->is_training = false; });
  History& history = state.history;
  const auto plan = std::tuple(history.run_start, history.run_end, history.run_data);
  const Index steps = state.moments.steps;
  const bool was_restored = state.is_restored;
  try {
    run_epochs(state, data, options, context);
  } catch (const std::exception&) {
    if (state.moments.steps != steps) throw;
    std::tie(history.run_start, history.run_end, history.run_data) = plan;
    if (was_restored && options.resume) restore_best_weights(state);
    state.is_restored = state.is_restored || was_restored;
    throw;
  }
}

}  // namespace headwise::runtime
