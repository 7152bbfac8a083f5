// The entry points that cpu/isa.h describes, each defined for float and double.
#pragma once

#include "engine/core/worker.h"
#include "engine/cpu/plans.h"
#include "engine/cpu/stats_plan.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
void prefill(const ForwardPlan& plan, Worker& worker);
template <class T>
void decode(const ForwardPlan& plan, Worker& worker);
template <class T>
void merge(const ForwardPlan& plan, Worker& worker);
template <class T>
void weights(const ForwardPlan& plan, Worker& worker);
template <class T>
void backward(const BackwardPlan& plan, const BackwardSchedule& schedule, Worker& worker);
template <class T>
void decode_backward(const BackwardPlan& plan, const BackwardSchedule& schedule, Worker& worker);
template <class T>
void matmul(const MatmulPlan& plan, Worker& worker);
template <class T>
void head_stats(const StatsPlan& plan, Worker& worker);

}  // namespace headwise::cpu::HEADWISE_ISA
