#pragma once

#include "model/state.h"

namespace headwise::model {

void train(State& state, const Data& data, const TrainOptions& options, const Context& context);

}  // namespace headwise::model
