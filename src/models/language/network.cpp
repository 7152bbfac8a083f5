// From text to a graph: picks the network, and wires its layers and blocks together.
#include "models/language/network.h"

#include <algorithm>

#include "models/language/layers.h"
#include "models/language/training.h"

namespace headwise::language {
namespace {

const NetworkSyntax& pick(const Source& source, const std::vector<NetworkSyntax>& networks, std::string_view name) {
  if (networks.empty()) source.error(std::ssize(source.text()), "the file has no network");
  const Names names = names_of(networks, &NetworkSyntax::name);
  std::set<std::string_view> seen;
  for (const NetworkSyntax& network : networks) {
    if (!seen.insert(network.name).second) source.error(network.at, "the network ", network.name, " is defined twice");
  }
  if (name.empty() && networks.size() == 1) return networks[0];
  if (name.empty())
    source.error(networks[1].at, "the file has several networks; pick one with --network: ", listed(names));
  const auto found = std::ranges::find(networks, name, &NetworkSyntax::name);
  if (found == networks.end())
    source.error(networks[0].at, "there is no network ", name, "; the file has ", listed(names),
                 suggestion(name, names));
  return *found;
}

/// Follows the blocks, to know what each residual and each bare Add() adds.
class Blocks {
 public:
  explicit Blocks(Wiring& wiring) : wiring_(wiring) {}

  void begin() { open_.push_back({wiring_.stream, wiring_.stream}); }

  void end(const Step& step) {
    const std::optional<NodeId> entry = open_.back().entry;
    open_.pop_back();
    after_add_ = false;
    if (step.kind != Step::Kind::end_residual) return;
    if (wiring_.stream == entry) wiring_.source.error(step.call.at, "this residual block has no layers");
    wiring_.builder.begin_layer("Add", step.call.at);
    wiring_.stream = wiring_.builder.add(wiring_.current(Use::features), entry.value_or(0));
    note_layer("Add");
  }

  void add_layer(const Step& step, const LayerKind& kind) {
    const Arguments arguments(wiring_.source, step.call, kind.names.front(), kind.parameters);
    wiring_.builder.begin_layer(kind.names.front(), step.call.at);
    wiring_.skipped = open_.back().skipped;
    wiring_.stream = kind.build(wiring_, arguments);
    note_layer(kind.names.front());
  }

 private:
  struct Open {
    /// Absent for the main input, before any layer has read it.
    std::optional<NodeId> entry, skipped;
    bool has_begun = false;
    bool began_with_norm = false;
  };

  /// Moves what a bare Add() adds past a block's embedding, past an Add, and past the norm after one (post-norm).
  void note_layer(std::string_view type) {
    const bool is_norm = type == "LayerNormalization";
    // Token ids cannot be added to, so a block really begins after its embedding and positions.
    const bool embeds = type == "Embedding" || (type == "PositionalEncoding" && !open_.back().has_begun);
    for (Open& block : open_) {
      if (type == "Embedding") block.has_begun = false;
      if (block.has_begun) continue;
      if (embeds) block.skipped = wiring_.stream;
      block.has_begun = !embeds;
      block.began_with_norm = is_norm;
    }
    Open& block = open_.back();
    if (type == "Add" || (is_norm && after_add_ && !block.began_with_norm)) block.skipped = wiring_.stream;
    after_add_ = type == "Add";
  }

  Wiring& wiring_;
  std::vector<Open> open_;
  bool after_add_ = false;
};

[[noreturn]] void refuse_layer(const Source& source, const Value& call, Names known) {
  const Names built_ins = layer_names();
  known.insert(known.end(), built_ins.begin(), built_ins.end());
  known.emplace_back("Residual");
  const std::string hint = suggestion(call.text, known);
  source.error(call.at, call.text, " is not a layer that Headwise has",
               hint.empty() ? "; it has " + listed(built_ins) : hint);
}

/// Whether a node's result depends on the order of the positions.
bool sees_order(const Node& node) {
  const auto* attention = std::get_if<op::Attention>(&node.operation);
  if (attention != nullptr) return attention->rope || attention->causal || attention->window;
  return node.is<op::Positions, op::Flatten>();
}

}  // namespace

Network read_network(const std::string& file_name, std::string_view text, std::string_view name) {
  Source source(file_name, text);
  const FileSyntax file = parse_file(source);
  const NetworkSyntax& syntax = pick(source, file.networks, name);
  Expander expander(source, file.macros, layer_names());
  const Arguments sections(
      source, expander.evaluate({Value::Kind::map, syntax.at, "a network", 0, syntax.sections}), "network",
      {{"input", "inputs"}, {"loss"}, {"optimizer"}, {"metrics"}, {"train", "training"}, {"execution", "execute"}});
  if (sections.find("input") == nullptr)
    source.error(syntax.at, syntax.name, " needs an input section, such as input: (128, 64)");

  Builder builder(source);
  Inputs inputs(source, builder, *sections.find("input"));
  Wiring wiring{source, builder, inputs};
  Blocks blocks(wiring);
  for (const Step& step : expander.expand(syntax.layers)) {
    if (step.kind == Step::Kind::begin_block) {
      blocks.begin();
    } else if (step.kind != Step::Kind::layer) {
      blocks.end(step);
    } else if (const LayerKind* kind = find_layer_kind(step.call.text)) {
      blocks.add_layer(step, *kind);
    } else {
      refuse_layer(source, step.call, expander.macro_names());
    }
  }
  const Location layers_at = syntax.layers_at.value_or(syntax.at);
  if (!wiring.stream) source.error(layers_at, syntax.name, " needs a layers section with at least one layer");

  Graph& graph = builder.graph();
  graph.name = syntax.name;
  graph.output = wiring.stream.value_or(0);
  graph.training = read_training(source, expander, sections, graph);
  inputs.warn_of_unused();

  if (std::ranges::any_of(graph.nodes, &Node::is<op::Attention>) && std::ranges::none_of(graph.nodes, sees_order)) {
    source.warn(layers_at, "this network cannot see the order of a sequence; add PositionalEncoding() or rope=true");
  }
  return {std::move(graph), source.remarks()};
}

}  // namespace headwise::language
