// The run-time settings of a plan, which need no kernel of their own. The cost model cannot tell
// them apart, so a rule gives the default, and tuning tries the others.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

// The plan with each mix of settings that can matter to it, the default first. A setting that
// the options pin has that value, if the plan can have it.
std::vector<GemmPlan> with_settings(const GemmProblem& problem, const GemmPlan& plan,
                                    const GemmEstimate& estimate);

}  // namespace tilepipe::detail
