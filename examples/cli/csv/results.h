// The benchmark's rows as CSV. docs/performance.md describes the columns.
#pragma once

#include "../../timing/report.h"

namespace tilepipe::timing {

// One line, with its newline. A cell's own line ends become spaces.
std::string to_csv(const Row& row);
absl::StatusOr<Row> row_from_csv(const std::string& line);

// A whole file.
std::string to_csv(std::span<const Row> rows);
absl::StatusOr<std::vector<Row>> rows_from_csv(const std::string& bytes);

// Figures that another process took: a file with the columns op, peer, shape and us.
absl::StatusOr<std::vector<Row>> peers_from_csv(const std::string& bytes);

}  // namespace tilepipe::timing
