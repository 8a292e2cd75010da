#!/usr/bin/env bash
# usage: with-library.sh FOLDER PACKAGE FILE VARIABLE COMMAND...
# Installs a package from PyPI into FOLDER, and runs COMMAND with VARIABLE set to its library FILE.
set -euo pipefail
folder=$1 package=$2 file=$3 variable=$4
python3 -m pip install --quiet --no-deps --upgrade --root-user-action=ignore --target "$folder" "$package"
library=$(find "$folder" -name "$file" -print -quit)
[[ $library ]] || { echo "$package has no $file" >&2 && exit 1; }
ls "$folder" | grep dist-info
exec env "$variable=$library" "${@:5}"
