#include "cases.h"

#include <cstdlib>

#include "engine/attention/run.h"
#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "engine/core/views.h"
#include "engine/cpu/plans.h"
#include "engine/reference/reference.h"

namespace headwise::test {
namespace {

class Generator {
 public:
  explicit Generator(std::uint64_t seed, bool narrow = false, bool mixed = false)
      : random_(seed), narrow_(narrow), mixed_(mixed) {
    case_.seed = seed;
  }

  Case make(bool weights, Index largest_size = max_head_size) {
    has_blocks_ = mixed_ && !one_in(3);
    choose_sizes(largest_size);
    const DType dtype = narrow_ && !mixed_ ? pick({DType::bfloat16, DType::float16}) : any_floating();
    const auto stored = [&] {
      if (has_blocks_ && !one_in(4)) return formats[random_.below(std::ssize(formats))].type;
      return mixed_ ? any_floating() : dtype;
    };
    const Index value_heads = one_in(8) ? pick({Index{1}, sizes_.heads}) : sizes_.kv_heads;
    case_.q = tensor("q", dtype, joined(sizes_.batch, {sizes_.heads, sizes_.queries, sizes_.head_size}), gaussian());
    case_.k = tensor("k", stored(), joined(thinned(sizes_.batch, 6), {sizes_.kv_heads, sizes_.keys, sizes_.head_size}),
                     gaussian());
    if (!weights && mixed_ && sizes_.value_size <= sizes_.head_size && one_in(4)) {
      case_.v = sliced(case_.k, -1, {0, sizes_.value_size});
      note("v is the start of k");
    } else if (!weights) {
      case_.v = tensor("v", stored(), joined(thinned(sizes_.batch, 6), {value_heads, sizes_.keys, sizes_.value_size}),
                       gaussian());
    } else if (one_in(2) && sizes_.queries > 0) {
      case_.rows.emplace(pick({0, 1, 5, 40, 140}));
      for (Index& row : *case_.rows) row = random_.below(sizes_.queries);
      note("rows");
    }
    choose_positions();
    choose_scores();
    case_.all_gradients = !one_in(3);
    case_.lse_gradient = one_in(3);
    case_.lse = !narrow_ || one_in(4);
    return std::move(case_);
  }

 private:
  bool one_in(Index count) { return random_.below(count) == 0; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_.below(std::ssize(choices))];
  }

  DType any_floating() {
    return pick({DType::float32, DType::float32, DType::bfloat16, DType::float16, DType::float64});
  }

  std::function<double(Index)> gaussian() {
    return [this](Index) { return normal(random_); };
  }

  void note(const std::string& text) { case_.description += text + "; "; }

  /// Now and then `shape` has a size of 1, or fewer leading axes.
  Dims thinned(const Dims& shape, Index rarity) {
    Dims result;
    for (const Index size : shape) {
      const bool broadcast = one_in(rarity);
      if (!broadcast || result.rank() > 0 || one_in(2)) result.push_back(broadcast ? 1 : size);
    }
    return result;
  }

  MutableTensorView tensor(const std::string& name, DType dtype, const Dims& shape,
                           const std::function<double(Index)>& value) {
    MutableTensorView view = case_.arrays.scrambled(dtype, shape, random_);
    fill(view, value);
    if (shape.rank() > 1 && one_in(12)) view.strides[static_cast<int>(random_.below(shape.rank() - 1))] = 0;
    note(name + " " + std::string(to_string(dtype)) + to_string(shape) + to_string(view.strides));
    return view;
  }

  void choose_sizes(Index largest_size) {
    const auto length = [&] {
      if (narrow_) return pick<Index>({33, 65, 97, 128, 129, 150, 197, 300});
      return pick<Index>({0, 1, 1, 2, 3, 7, cpu::max_decode_rows, cpu::max_decode_rows + 1, 16, 17, 33, 65,
                          cpu::backward_tile_keys + 1, 25, cpu::forward_tile_keys + 1, 197, 300});
    };
    const auto size = [&] {
      if (has_blocks_) return pick<Index>({narrow_ ? 32 : 0, 32, 32, 64, 96, 128, 160, narrow_ ? 288 : largest_size});
      if (narrow_) return pick<Index>({32, 33, 40, 48, 64, 80, 131});
      return pick<Index>({0, 1, 3, 8, 8, 16, 16, 17, 32, 40, 64, 80, 128, largest_size});
    };
    do {
      sizes_.batch = one_in(60) ? Dims{0} : pick<Dims>({{}, {1}, {2}, {3}, {2, 2}});
      sizes_.kv_heads = pick({1, 1, 2, 3});
      sizes_.heads = sizes_.kv_heads * pick({1, 1, 2, 3, 4, 12});
      sizes_.queries = length();
      sizes_.keys = one_in(3) ? sizes_.queries : length();
      if (one_in(8)) sizes_.keys = pick({1, 2}) * cpu::split_keys + pick({1, 70});
      sizes_.head_size = size();
      sizes_.value_size = one_in(3) ? size() : sizes_.head_size;
    } while (element_count(sizes_.batch) * sizes_.heads * (sizes_.queries + 1) * (sizes_.keys + 1) *
                 (sizes_.head_size + sizes_.value_size + 16) >
             (narrow_ ? 8'000'000 : 3'000'000));
  }

  void choose_positions() {
    Options& options = case_.options;
    const DType integer = pick({DType::int32, DType::int64});
    const auto any_offset = [&](Index) { return static_cast<double>(random_.below(sizes_.keys + 8) - 4); };
    options.causal = one_in(3);
    if (one_in(5)) options.window.left = pick({0, 1, 5, 40, 1000});
    if (one_in(5)) options.window.right = pick({0, 2, 30});
    if (one_in(4)) {
      options.offsets = tensor("offsets", integer, thinned(sizes_.batch, 5), any_offset);
    } else if (sizes_.queries != sizes_.keys || one_in(4)) {
      options.offset = pick<Index>({0, sizes_.keys - sizes_.queries, static_cast<Index>(any_offset(0))});
    }
    note("causal " + std::to_string(static_cast<int>(options.causal)) + " window " +
         to_string(Dims{options.window.left.value_or(-1), options.window.right.value_or(-1)}) + " offset " +
         std::to_string(options.offset.value_or(0)));
    if (one_in(4)) {
      options.key_lengths = tensor("key_lengths", integer, thinned(sizes_.batch, 5),
                                   [&](Index) { return static_cast<double>(random_.below(sizes_.keys + 1)); });
    }
    if (one_in(5)) {
      double id = -3;
      options.segments = tensor("segments", integer, joined(thinned(sizes_.batch, 5), {sizes_.keys}),
                                [&](Index) { return id += one_in(sizes_.keys / 3 + 1) ? 2 : 0; });
    }
  }

  /// Says whether each element of a mask-shaped tensor is visible: noise, bands, blocks or whole rows.
  std::function<bool(Index)> pattern(const Dims& shape) {
    const Index columns = shape.rank() > 0 ? larger(shape[-1], 1) : 1;
    const Index rows = shape.rank() > 1 ? larger(shape[-2], 1) : 1;
    return [this, columns, rows, kind = random_.below(5)](Index index) {
      const Index row = index / columns % rows;
      const Index column = index % columns;
      if (kind == 0) return !one_in(4);
      if (kind == 1) return column <= row + 3 && column + 20 > row;
      if (kind == 2) return (row / 32 + column / 50) % 3 != 1;
      return kind == 3 ? index / columns % 3 != 1 : true;
    };
  }

  void choose_scores() {
    Options& options = case_.options;
    const Dims scores = joined(sizes_.batch, {sizes_.heads, sizes_.queries, sizes_.keys});
    if (one_in(3)) {
      const Dims shape = thinned(scores, 3);
      options.mask = tensor("mask", DType::boolean, shape,
                            [visible = pattern(shape)](Index index) { return visible(index) ? 1 : 0; });
    }
    if (one_in(3)) {
      const Dims shape = thinned(scores, 3);
      const double deviation = pick({0, 1, 1});
      options.bias =
          tensor("bias", one_in(2) ? case_.q.dtype : any_floating(), shape, [&, visible = pattern(shape)](Index index) {
            return visible(index) ? deviation * normal(random_) + 0.0 : -infinity;
          });
    }
    if (one_in(5)) {
      // Gentle enough that no row's bias passes ±30, past which float32 absorbs the scores.
      const auto steepest = 10 / static_cast<double>(sizes_.queries + sizes_.keys + 8);
      options.alibi =
          tensor("alibi", any_floating(), {sizes_.heads}, [&](Index) { return steepest * random_.uniform(); });
      // The reference's own scores would lose the digits of float64 so far from the keys.
      if (case_.seed % 2 == 0 && !options.offsets && case_.q.dtype != DType::float64) {
        options.offset = 100'000;
        note("far offset");
      }
    }
    if (one_in(4))
      options.sinks =
          tensor("sinks", any_floating(), one_in(4) ? thinned(leading(scores, 2), 3) : Dims{sizes_.heads}, gaussian());
    if (one_in(4)) options.scale = pick({0.0, -1.0, 0.5, 1.5}) / std::sqrt(larger(sizes_.head_size, 1));
    if (one_in(5)) options.softcap = pick({0.5, 2.0, 50.0});
    if (one_in(4)) options.dropout = pick({0.1, 0.1, 0.5, 0.5, 1.0});
    options.seed = random_.bits();
    note("scale " + std::to_string(options.scale.value_or(not_a_number)) + " softcap " +
         std::to_string(options.softcap.value_or(0)) + " dropout " + std::to_string(options.dropout));
  }

  Random random_;
  bool narrow_, mixed_;
  bool has_blocks_ = false;
  Sizes sizes_{};
  Case case_;
};

/// The size of the terms that make up a result. A result that cancels to less, such as dq when a row sees one
/// key, is judged against them.
double size_of_terms(const Case& input, const std::string& name, const Results& expected) {
  if (name == "output" || name == "dv") return 0.1;
  if (name == "lse") return 1;
  double squares = 0;
  for (const double value : expected.at("output")) squares += value * value;
  return std::max(1.0, std::sqrt(squares) * (input.q.strides[-2] == 0 ? 4 : 1) / 2);
}

}  // namespace

Case plain_case(const Sizes& sizes, DType dtype) {
  Case result;
  Random random(1);
  result.q = result.arrays.normal(dtype, joined(sizes.batch, {sizes.heads, sizes.queries, sizes.head_size}), random);
  result.k = result.arrays.normal(dtype, joined(sizes.batch, {sizes.kv_heads, sizes.keys, sizes.head_size}), random);
  result.v = result.arrays.normal(dtype, joined(sizes.batch, {sizes.kv_heads, sizes.keys, sizes.value_size}), random);
  return result;
}

Case random_case(std::uint64_t seed, bool weights, Index largest_size) {
  return Generator(seed).make(weights, largest_size);
}

Case random_narrow_case(std::uint64_t seed) { return Generator(seed, true).make(false); }

Case random_cache_case(std::uint64_t seed, bool weights, bool narrow) {
  return Generator(seed, narrow, true).make(weights);
}

Results run(const Case& input, const Backend& backend, const Context& context) {
  const TensorView v = input.v.value_or(MutableTensorView());
  const Call call(input.q, input.k, input.v ? &v : nullptr, input.options,
                  input.rows ? Rows(*input.rows) : std::nullopt);
  const DType wide = compute_type(input.q.dtype);
  Arrays arrays;
  Random layouts(input.seed);
  std::map<std::string, MutableTensorView> views;
  const auto result = [&](const std::string& name, DType dtype, const Dims& shape) {
    return views[name] = arrays.scrambled(&backend == &reference::backend ? DType::float64 : dtype, shape, layouts);
  };
  const MutableTensorView output = result("output", input.q.dtype, call.output_shape());
  const MutableTensorView statistics = arrays.scrambled(wide, call.statistics_shape(), layouts);
  const auto lse = input.lse ? std::optional(result("lse", wide, call.lse_shape())) : std::nullopt;
  run_forward(call, {output, lse, statistics}, context, backend);
  const auto all_values = [&] {
    Results results;
    for (const auto& [name, view] : views) results[name] = values_of(view);
    return results;
  };
  if (!input.backward) return all_values();

  Random values(input.seed + 1);
  const MutableTensorView output_gradient = arrays.scrambled(input.q.dtype, call.output_shape(), layouts);
  fill(output_gradient, [&](Index) { return input.output_gradient.value_or(normal(values)); });
  Upstream upstream{output, statistics, output_gradient};
  if (input.lse_gradient) upstream.lse_gradient = arrays.normal(wide, call.lse_shape(), values);
  const auto gradient = [&](const std::string& name,
                            const std::optional<TensorView>& argument) -> std::optional<MutableTensorView> {
    if (!argument || is_quantized(argument->dtype) || (!input.all_gradients && values.below(2) == 0))
      return std::nullopt;
    return result(name, argument->dtype, argument->shape);
  };
  run_backward(call, upstream,
               {gradient("dq", input.q), gradient("dk", input.k), gradient("dv", input.v),
                gradient("dbias", input.options.bias), gradient("dsinks", input.options.sinks)},
               context, backend);
  return all_values();
}

std::uint64_t case_count(std::uint64_t usual) {
  const char* count = std::getenv("HEADWISE_TEST_CASES");
  return count != nullptr ? std::stoull(count) : usual;
}

double tolerance(DType dtype, bool gradient) {
  switch (is_quantized(dtype) ? DType::float16 : dtype) {
    case DType::float64:
      return gradient ? 1e-12 : 1e-13;
    case DType::float16:
      return gradient ? 3e-3 : 1e-3;
    case DType::bfloat16:
      return gradient ? 2e-2 : 8e-3;
    default:
      return gradient ? 2e-5 : 5e-6;
  }
}

std::string mismatches(const Case& input, const Backend& backend) {
  const Results expected = run(input, reference::backend);
  std::string faults;
  for (const auto& [name, actual] : run(input, backend)) {
    double allowed = tolerance(name == "lse" ? compute_type(input.q.dtype) : input.q.dtype, name[0] == 'd');
    for (const DType type : {input.k.dtype, input.v.value_or(input.k).dtype}) {
      if (name != "lse") allowed = std::max(allowed, tolerance(type, name[0] == 'd'));
    }
    for (const auto& [own_name, argument] : {std::pair{"dbias", input.options.bias}, {"dsinks", input.options.sinks}}) {
      if (argument && name == own_name) allowed = std::max(allowed, tolerance(argument->dtype, true));
    }
    const double error = relative_error(actual, expected.at(name), size_of_terms(input, name, expected));
    if (error > allowed || std::isnan(error))
      faults += concatenate(name, " is off by ", error, ", over ", allowed, "; ");
  }
  return faults.empty() ? faults : concatenate(faults, "case ", input.seed, ": ", input.description);
}

}  // namespace headwise::test
