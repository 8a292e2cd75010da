// Everything that a kernel needs. It is safe under nvcc, NVRTC and a host compiler alike.
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/pipeline/block_scaled_mma.h>
#include <tilepipe/pipeline/cluster_sum.h>
#include <tilepipe/pipeline/dense_mma.h>
#include <tilepipe/pipeline/early_loader.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/gating.h>
#include <tilepipe/pipeline/matrix_io.h>
#include <tilepipe/pipeline/promoted_mma.h>
#include <tilepipe/pipeline/register_math.h>
#include <tilepipe/pipeline/requantize.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/scheduler.h>
#include <tilepipe/pipeline/source_views.h>
#include <tilepipe/pipeline/stage_mask.h>
#include <tilepipe/pipeline/steps.h>
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/pipeline/transposing_epilogue.h>
#include <tilepipe/pipeline/turns.h>
#include <tilepipe/pipeline/work.h>
#include <tilepipe/runtime/isa/isa.h>
