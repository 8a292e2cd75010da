// How the GEMM kernels of every architecture take their sums to D.
#pragma once

#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/pipeline/epilogue/early_input.h>
#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/epilogue/transposing_epilogue.h>

namespace tilepipe::detail {

template <GemmConfig C, class Math> struct OutputOf {
  using Out = ElementOf<C.output>;
  static constexpr bool kClips = C.work().clips_rows();
  using Type = Select<
      C.swapped(),
      Select<C.tma_output,
             TransposingEpilogue<Out, Math, C.tile_m, C.output_slots, kClips, C.ragged_output>,
             DirectTransposingEpilogue<Out>>,
      Select<C.tma_output, TmaEpilogue<Out, Math, C.output_slots, kClips, C.ragged_output>,
             DirectEpilogue<Out>>>;
};
// The epilogue of role `Math`.
template <GemmConfig C, class Math> using GemmOutput = typename OutputOf<C, Math>::Type;

template <GemmConfig C>
inline constexpr OutputForm kOutputForm = C.swapped()  ? OutputForm::kTransposed
                                          : C.halves() ? OutputForm::kHalves
                                                       : OutputForm::kPlain;

// Fetches the matrices that the steps add into L2. A role of `Threads` calls it.
template <GemmConfig C, int Threads, class Work>
TILEPIPE_DEVICE void prefetch_steps([[maybe_unused]] const EpilogueParams& steps,
                                    [[maybe_unused]] const Work& work, int warp) {
  constexpr EpilogueConfig kSteps = C.epilogue;
  [[maybe_unused]] const int thread = warp * kWarpThreads + isa::lane_index();
  if constexpr (kSteps.c.present && kSteps.gate != Gate::kHalves) {
    prefetch_input<FloatOf<kSteps.c.type>, Threads>(steps.c, work.place(), {C.tile_m, C.tile_n},
                                                    thread);
  }
  if constexpr (kSteps.residual.present) {
    constexpr int kGated = kSteps.gate == Gate::kNone ? 0 : 1;
    OutputPlace place = work.place();
    place.origin.col >>= kGated;
    place.col_end >>= kGated;
    prefetch_input<FloatOf<kSteps.residual.type>, Threads>(steps.residual, place,
                                                           {C.tile_m, C.tile_n >> kGated}, thread);
  }
}

// For a kernel whose warps hold any part of a tile. Each writes 16 rows of the MMA at a time.
template <GemmConfig C, class Custom, class Math> class RowWriter {
 public:
  using Output = typename OutputOf<C, Math>::Type;

  // `warp` is its index in the role.
  TILEPIPE_DEVICE RowWriter(const typename Output::Sink& sink, typename Output::Storage& slabs,
                            int warp)
      : output_(open(sink, slabs, warp)) {}

  // Takes the rows that start at `corner` of the MMA's tile through the steps, and out to D.
  template <int Cols>
  TILEPIPE_DEVICE void write(const EpilogueParams& steps, const RegisterTile<float, Cols>& rows,
                             OutputPlace place, Coord corner) {
    constexpr EpilogueConfig kSteps = C.epilogue;
    constexpr OutputForm kForm = kOutputForm<C>;
    place.origin =
        place.origin + (kForm == OutputForm::kTransposed ? Coord{corner.col, corner.row} : corner);
    const WarpgroupTile<float, kWarpgroupRows, Cols> tile{{rows}};
    output_.write(apply_epilogue<kSteps, Custom>(steps, outputs_of<kForm>(tile, place, 0)));
  }
  TILEPIPE_DEVICE void finish() { output_.finish(); }

 private:
  TILEPIPE_DEVICE static Output open(const typename Output::Sink& sink,
                                     typename Output::Storage& slabs, int warp) {
    if constexpr (C.swapped()) {
      return Output(sink, slabs, warp);
    } else {
      return Output(sink, slabs, warp, 0);
    }
  }

  Output output_;
};

}  // namespace tilepipe::detail
