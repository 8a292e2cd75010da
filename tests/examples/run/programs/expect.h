// How the test programs check themselves. They know nothing of tilepipe.
#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(...)                                                  \
  do {                                                               \
    if (!(__VA_ARGS__)) {                                            \
      std::printf("line %d: expected %s\n", __LINE__, #__VA_ARGS__); \
      std::exit(9);                                                  \
    }                                                                \
  } while (false)
#define OK(...) EXPECT((__VA_ARGS__) == 0)
