// How the programs of this project judge a product, and end.
#pragma once

#include <cstdio>

#include <tilepipe/ops/gemm/reference.h>
#include <tilepipe/runtime/device/status.h>

inline absl::Status judge(const absl::StatusOr<tilepipe::GemmCheck>& check) {
  TILEPIPE_RETURN_IF_ERROR(check.status());
  absl::PrintF("error against float64: %.2e (bound %.2e)\n", check->error, check->bound);
  return check->passed() ? absl::OkStatus() : absl::AbortedError("the product is wrong");
}

inline int exit_status(const absl::Status& status) {
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
