// The whole instruction seam, for kernels that work below the pipeline layer.
#pragma once

#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/approximate.h>
#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/atomic.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/bulk.h>
#include <tilepipe/runtime/isa/cp_async.h>
#include <tilepipe/runtime/isa/cvt.h>
#include <tilepipe/runtime/isa/cvt_microscaled.h>
#include <tilepipe/runtime/isa/launch_control.h>
#include <tilepipe/runtime/isa/matrix.h>
#include <tilepipe/runtime/isa/mbarrier.h>
#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/mma.h>
#include <tilepipe/runtime/isa/print.h>
#include <tilepipe/runtime/isa/registers.h>
#include <tilepipe/runtime/isa/tcgen05.h>
#include <tilepipe/runtime/isa/thread.h>
#include <tilepipe/runtime/isa/tma.h>
#include <tilepipe/runtime/isa/vote.h>
#include <tilepipe/runtime/isa/wgmma.h>
