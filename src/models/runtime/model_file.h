// A model as one safetensors file. docs/models.md describes the format.
#pragma once

#include <filesystem>

#include "models/runtime/state.h"
#include "models/store/json.h"

namespace headwise::runtime {

/// Every later release must read this version: raise it with any change, and keep the old reader. A file
/// states the oldest version that can hold it.
inline constexpr Index format_version = 3;

[[nodiscard]] store::Json to_json(const Language& language);
/// Throws InvalidArgument unless it fits the network.
[[nodiscard]] Language read_language(const store::Json& json, const State& state);
[[nodiscard]] store::Json to_json(const Epoch& epoch);
[[nodiscard]] store::Json to_json(const History& history);

/// Throws what save_model would, so that a run can fail before its first epoch.
void check_can_save(const std::filesystem::path& path);

void save_model(const State& state, const std::filesystem::path& path, const Context& context = {});

/// Reads a saved model, or makes a new one from a .neural file. The contents decide which, not the name.
[[nodiscard]] State load_model(const std::filesystem::path& path, const ModelOptions& options,
                               const Context& context = {});

}  // namespace headwise::runtime
