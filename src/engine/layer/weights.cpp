// Building a layer, and reading and writing its weights.
#include <atomic>

#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"
#include "engine/layer/random.h"
#include "engine/layer/state.h"

namespace headwise {
namespace {

std::string name_of(Projection projection, std::string_view part) {
  constexpr std::array names{"query_", "key_", "value_", "output_"};
  return names.at(static_cast<std::size_t>(projection)) + std::string(part);
}

std::atomic<std::uint64_t> last_layer_id = 0;

}  // namespace

MultiHeadAttention::MultiHeadAttention(const LayerConfig& config, std::uint64_t seed, const Context& context) {
  const LayerSizes sizes(config);
  state_.reset(new State{sizes, sizes.filled(config), ++last_layer_id});  // NOLINT(modernize-make-unique): an aggregate
  Random random(seed);
  Watch watch(context);
  for (const auto projection : {Projection::query, Projection::key, Projection::value, Projection::output}) {
    const Tensor weight(DType::float32, weight_shape(projection));
    fill_uniform(weight.view(), glorot_limit(weight.view().shape), random, watch);
    set_weight(projection, weight.view(), context);
    if (!config.use_bias) continue;
    state_->projections[projection].bias =
        std::make_shared<Tensor>(Tensor::zeros(config.dtype, {weight.view().shape[1]}));
  }
}

MultiHeadAttention::MultiHeadAttention(MultiHeadAttention&&) noexcept = default;
MultiHeadAttention& MultiHeadAttention::operator=(MultiHeadAttention&&) noexcept = default;
MultiHeadAttention::~MultiHeadAttention() = default;

const LayerConfig& MultiHeadAttention::config() const { return state_->config; }

Dims MultiHeadAttention::weight_shape(Projection projection) const { return state_->sizes.weight_shape(projection); }

void MultiHeadAttention::set_weight(Projection projection, const TensorView& weight, const Context& context) {
  const Dims shape = weight_shape(projection);
  check_floating(name_of(projection, "weight"), weight);
  check_shape(name_of(projection, "weight"), weight, shape);
  Team team(context);
  auto packed = std::make_shared<cpu::PackedMatrix>(config().dtype, shape[0], shape[1]);
  packed->pack(weight, team);
  const std::scoped_lock lock(state_->mutex);
  state_->projections[projection].weight = std::move(packed);
}

void MultiHeadAttention::set_bias(Projection projection, const TensorView& bias, const Context& context) {
  if (!config().use_bias) fail(name_of(projection, "bias"), " cannot be set: the layer has no biases");
  check_floating(name_of(projection, "bias"), bias);
  check_shape(name_of(projection, "bias"), bias, {weight_shape(projection)[1]});
  Team team(context);
  auto copy = std::make_shared<Tensor>(config().dtype, bias.shape);
  cpu::copy_to(copy->view(), bias, team);
  const std::scoped_lock lock(state_->mutex);
  state_->projections[projection].bias = std::move(copy);
}

void MultiHeadAttention::read_weight(Projection projection, const MutableTensorView& weight,
                                     const Context& context) const {
  check_result(name_of(projection, "weight"), weight, weight_shape(projection));
  Team team(context);
  state_->snapshot()[projection].weight->unpack(weight, team);
}

void MultiHeadAttention::read_bias(Projection projection, const MutableTensorView& bias, const Context& context) const {
  if (!config().use_bias) fail(name_of(projection, "bias"), " cannot be read: the layer has no biases");
  check_result(name_of(projection, "bias"), bias, {weight_shape(projection)[1]});
  Team team(context);
  cpu::copy_to(bias, state_->snapshot()[projection].bias->view(), team);
}

}  // namespace headwise
