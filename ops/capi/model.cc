// Models in a caller's memory, in the C interface.
#include <tilepipe/ops/capi/detail/boundary.h>
#include <tilepipe/ops/formats/stored/detail/model_questions.h>

using namespace tilepipe;

tilepipe_code tilepipe_model_ask(const char* question, const char** answer) {
  return capi::guarded([&]() -> absl::Status {
    thread_local std::string text;
    TILEPIPE_RETURN_IF_ERROR(capi::check_given({{"question", question}, {"answer", answer}}));
    TILEPIPE_ASSIGN_OR_RETURN(text, detail::stored::answer_about_model(question));
    *answer = text.c_str();
    return absl::OkStatus();
  });
}
