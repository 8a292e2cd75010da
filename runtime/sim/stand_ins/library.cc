// All that one of NVIDIA's libraries has to itself: a runtime's version.
#ifdef TILEPIPE_RUNTIME_MAJOR
extern "C" int cudaRuntimeGetVersion(int* version) {
  constexpr int kInvalidValue = 1;
  if (version == nullptr) return kInvalidValue;
  *version = TILEPIPE_RUNTIME_MAJOR == 12 ? 12080 : 1000 * TILEPIPE_RUNTIME_MAJOR;
  return 0;
}
#endif
