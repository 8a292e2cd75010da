// Everything that a kernel needs. It is safe under nvcc, NVRTC and a host compiler alike.
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/pipeline/epilogue/cluster_sum.h>
#include <tilepipe/pipeline/epilogue/early_input.h>
#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/epilogue/gating.h>
#include <tilepipe/pipeline/epilogue/requantize.h>
#include <tilepipe/pipeline/epilogue/steps.h>
#include <tilepipe/pipeline/epilogue/transposing_epilogue.h>
#include <tilepipe/pipeline/load/early_loader.h>
#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/pipeline/load/source_views.h>
#include <tilepipe/pipeline/register_math.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/schedule/carry.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/block_scaled_mma.h>
#include <tilepipe/pipeline/sm90/dense_mma.h>
#include <tilepipe/pipeline/sm90/promoted_mma.h>
#include <tilepipe/pipeline/stage_mask.h>
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/pipeline/turns.h>
#include <tilepipe/runtime/isa/isa.h>
