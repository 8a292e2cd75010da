// What a binding needs to know to quantise and save a model that is in its own memory. The
// questions and answers are JSON, and `tilepipe_model_ask` in ops/capi/tilepipe.h lists their
// members.
#pragma once

#include <string>

#include <absl/status/statusor.h>

namespace tilepipe::detail::stored {

absl::StatusOr<std::string> answer_about_model(const std::string& question);

}  // namespace tilepipe::detail::stored
