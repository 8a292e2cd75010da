// The simulated driver's own functions, as they are. Another file may serve one in its own way.
#define TILEPIPE_LINKAGE [[gnu::weak, gnu::visibility("hidden")]]
#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {

// On the way, cuda.h's macros give each name its _v2.
#define TILEPIPE_SERVE_AS_IS(function) TILEPIPE_SERVE(function, kSameAs<&Api::function>)
TILEPIPE_DRIVER_FUNCTIONS(TILEPIPE_SERVE_AS_IS)
TILEPIPE_FURTHER_DRIVER_FUNCTIONS(TILEPIPE_SERVE_AS_IS)
TILEPIPE_SERVE_AS_IS(cuFuncGetParamInfo)
#undef TILEPIPE_SERVE_AS_IS

}  // namespace tilepipe::sim::stand_ins
