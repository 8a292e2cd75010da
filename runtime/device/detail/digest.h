// The hash that names kernels, cache entries and tuning tables.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace tilepipe::detail {

// 32 hex digits that depend on each piece, and on where one ends.
std::string digest_of(std::initializer_list<std::string_view> pieces);

}  // namespace tilepipe::detail
