// Tensor files, built byte by byte as the formats' own writers lay them out.
#include <algorithm>
#include <csignal>
#include <fstream>
#include <sys/resource.h>

#include <absl/strings/str_cat.h>

#include <tilepipe/runtime/io/tensor_file.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Numbers = std::vector<double>;

std::string put(const std::string& name, const std::string& bytes) {
  const fs::path path = scratch_folder() / name;
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::string little_endian(u64 value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(value >> (8 * i));
  return text;
}

template <class T> std::string bytes_of(std::initializer_list<T> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T)};
}

std::string npy_with_header(std::string header, const std::string& data, char version = 1) {
  const int length_bytes = version == 1 ? 2 : 4;
  while ((8 + length_bytes + header.size() + 1) % 64 != 0) header += ' ';
  header += '\n';
  return "\x93NUMPY"s + version + '\0' + little_endian(header.size(), length_bytes) + header + data;
}

std::string npy(const std::string& type, const std::string& shape, const std::string& data,
                bool fortran = false, char version = 1) {
  return npy_with_header(absl::StrCat("{'descr': '", type, "', 'fortran_order': ",
                                      fortran ? "True" : "False", ", 'shape': ", shape, ", }"),
                         data, version);
}

std::string entry(const std::string& name, const std::string& type, const std::string& shape,
                  u64 begin, u64 end) {
  return absl::StrFormat(R"("%s":{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]})", name, type,
                         shape, begin, end);
}

std::string safetensors(const std::string& entries, const std::string& data, size_t pad_to = 0) {
  std::string header = "{" + entries + "}";
  header.resize(std::max(header.size(), pad_to), ' ');
  return little_endian(header.size(), 8) + header + data;
}

absl::StatusOr<HostTensor> read_bytes(const std::string& bytes, const std::string& name = "") {
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::open(put("tensor", bytes)));
  return file.read(name);
}

// One element of each type, little-endian.
struct Sample {
  DType dtype;
  std::string safetensors_name;
  std::string npy_name;  // Empty where NumPy lacks the type.
  std::string bytes;
  double value;
};

std::vector<Sample> samples() {
  return {
      {DType::kF64, "F64", "f8", bytes_of({-0.1}), -0.1},
      {DType::kF32, "F32", "f4", bytes_of({-0.1F}), -0.1F},
      {DType::kF16, "F16", "f2", little_endian(0xbe00, 2), -1.5},
      {DType::kBf16, "BF16", "", little_endian(0xbfc0, 2), -1.5},
      {DType::kE4m3, "F8_E4M3", "", "\xbc", -1.5},
      {DType::kE5m2, "F8_E5M2", "", "\xbe", -1.5},
      {DType::kUe8m0, "F8_E8M0", "", "\x82", 8},
      {DType::kBool, "BOOL", "b1", "\x01", 1},
      {DType::kI8, "I8", "i1", "\xfe", -2},
      {DType::kU8, "U8", "u1", "\xfe", 254},
      {DType::kI16, "I16", "i2", bytes_of<short>({-300}), -300},
      {DType::kU16, "U16", "u2", bytes_of<u16>({60000}), 60000},
      {DType::kI32, "I32", "i4", bytes_of({-70000}), -70000},
      {DType::kU32, "U32", "u4", bytes_of({4000000000U}), 4e9},
      {DType::kI64, "I64", "i8", bytes_of({-5000000000L}), -5e9},
      {DType::kU64, "U64", "u8", bytes_of({10000000000000000000UL}), 1e19},
  };
}

TEST_CASE("every type is read from both formats, in each version and byte order") {
  for (const Sample& sample : samples()) {
    INFO(sample.safetensors_name);
    const HostTensor expected = filled(sample.dtype, {2}, sample.value);
    CHECK_EQ(expected.get(1), sample.value);
    const std::string data = sample.bytes + sample.bytes;
    const std::string stored = entry("x", sample.safetensors_name, "[2]", 0, data.size());
    CHECK(same_bits(must(read_bytes(safetensors(stored, data), "x")), expected));
    if (sample.npy_name.empty()) continue;
    for (char version = 1; version <= 3; ++version) {
      const auto read = [&](const char* order, const std::string& bytes) {
        return must(read_bytes(npy(order + sample.npy_name, "(2,)", bytes, false, version)));
      };
      CHECK(same_bits(read(sample.bytes.size() == 1 ? "|" : "<", data), expected));
      CHECK(same_bits(read(">", {data.rbegin(), data.rend()}), expected));
    }
  }
}

TEST_CASE("an .npy file may be in Fortran order, a scalar, empty, or of long doubles") {
  const std::string counting = bytes_of<short>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  const HostTensor fortran = must(read_bytes(npy("<i2", "(2, 3, 2)", counting, true)));
  CHECK_EQ(to_string(fortran.shape()), "[2, 3, 2]");
  CHECK_EQ(values_of(fortran), Numbers{0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11});
  CHECK_EQ(values_of(must(read_bytes(npy(">i2", "(2, 2)", "\0\1\0\2\0\3\0\4"s, true)))),
           Numbers{1, 3, 2, 4});
  CHECK(same_bits(must(read_bytes(npy("<f4", "()", bytes_of({2.5F}), true))),
                  filled(DType::kF32, {}, 2.5)));
  CHECK_EQ(to_string(must(read_bytes(npy("<f4", "(0, 7)", "", true))).shape()), "[0, 7]");
  CHECK_EQ(values_of(must(read_bytes(npy("<f16", "(2,)", bytes_of({0.5L, -3.0L}))))),
           Numbers{0.5, -3});
  const std::string other_writer = R"({"shape":(1L,2L),"fortran_order":False,"descr":"|u1"})";
  CHECK_EQ(values_of(must(read_bytes(npy_with_header(other_writer, "\1\2")))), Numbers{1, 2});
}

TEST_CASE("an .npy file that disagrees with itself is refused") {
  const std::pair<std::string, const char*> cases[] = {
      {npy("<f4", "(1,)", "1234", false, 4), "version 4"},
      {npy("<f4", "(2,)", "1234"), "is truncated"},
      {npy("<f4", "(1,)", "12345"), "more than one array"},
      {npy("<f4", "(-1,)", ""), "negative size"},
      {npy("<f4", "(4294967296, 4294967296)", ""), "2^48"},
      {npy("<f4", "(two,)", ""), "no integer"},
      {npy("<f4", "1", "1234"), "not a tuple"},
      {npy("<c8", "(1,)", "12345678"), "a real float"},
      {npy("|O", "(1,)", "12345678"), "a real float"},
      {npy("<V2", "(1,)", "12"), "save bfloat16"},
      {npy_with_header("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}", "1234"),
       "named fields"},
      {npy_with_header("{'descr': '<f4', 'fortran_order': 0, 'shape': ()}", "1234"),
       "True or False"},
      {npy_with_header("{'descr': '<f4'}", "1234"), "must have"},
      {"\x93NUMPY\2\0\xff\xff\xff\xff"s, "claims a header"},
  };
  for (const auto& [bytes, sentence] : cases) CHECK_REFUSED(read_bytes(bytes), sentence);
}

TEST_CASE("a safetensors file may have metadata, padding, empty tensors and types that we lack") {
  const std::string entries =
      absl::StrCat(entry("late", "U8", "[2]", 5, 7), R"(,"__metadata__":{"format":"pt","n":3},)",
                   entry("early", "F32", "[]", 1, 5), ",", entry("none", "F32", "[0,3]", 5, 5), ",",
                   entry("packed", "F6_E2M3", "[1]", 0, 1));
  const std::string data = "?" + bytes_of({2.5F}) + "\7\11";
  const TensorFile file =
      must(TensorFile::open(put("a.safetensors", safetensors(entries, data, 512))));
  CHECK_EQ(file.names(), std::vector<std::string>{"early", "late", "none", "packed"});
  CHECK_EQ(file.metadata(), Metadata{{"format", "pt"}, {"n", "3"}});
  CHECK_EQ(values_of(must(file.read("early"))), Numbers{2.5});
  CHECK_EQ(values_of(must(file.read("late"))), Numbers{7, 9});
  CHECK_EQ(must(file.read("none")).size(), 0);
  CHECK_REFUSED(file.read("packed"), "the type 'F6_E2M3'");
  CHECK_REFUSED(file.read("lat"), "has no tensor 'lat'; it holds late, early, none, packed");
}

TEST_CASE("a header's length may look like another format's first bytes, under any file name") {
  for (const size_t length : {u64{'{'}, 0x7b00UL, 0x0280UL, 0x8b1fUL, 0xfeffUL}) {
    const std::string bytes = safetensors(entry("x", "U8", "[1]", 0, 1), "\5", length);
    CHECK_EQ(must(must(TensorFile::open(put("misnamed.npy", bytes))).read("x")).get(0), 5);
  }
}

TEST_CASE("a safetensors file that disagrees with itself is refused") {
  const std::string a = entry("a", "U8", "[4]", 0, 4);
  const std::pair<std::string, const char*> cases[] = {
      {a + "," + entry("b", "U8", "[2]", 3, 5), "'a' and 'b' overlap"},
      {a + "," + entry("b", "U8", "[1]", 1, 2), "'a' and 'b' overlap"},
      {a + "," + entry("a", "U8", "[4]", 4, 8), "names 'a' twice"},
      {entry("a", "F32", "[2]", 0, 4), "needs 8 bytes, but its offsets give it 4"},
      {entry("a", "U8", "[9]", 0, 9), "truncated"},
      {entry("a", "U8", "[4]", 4, 0), "a start and an end"},
      {entry("a", "U8", "[-4]", 0, 4), "'shape' must be a list"},
      {entry("a", "U8", "[4.5]", 0, 4), "'shape' must be a list"},
      {entry("a", "U8", "[4294967296,4294967296]", 0, 0), "2^48"},
      {R"("a":{"shape":[]})", "no 'dtype'"},
      {R"("a":{"dtype":"U8","shape":[]})", "'data_offsets' must be a list"},
      {R"("__metadata__":[])", "metadata is not a JSON object"},
      {R"("__metadata__":{"a":)" + std::string(100000, '[') + std::string(100000, ']') + "}",
       "nested too deeply"},
      {a + ",", "not valid JSON"},
      {"\"\xff\":{}", "not valid JSON"},
  };
  for (const auto& [entries, sentence] : cases) {
    CHECK_REFUSED(read_bytes(safetensors(entries, "12345678"), "a"), sentence);
  }
  CHECK_REFUSED(read_bytes(little_endian(1UL << 40, 8) + "{}"), "claims a header");
  CHECK_REFUSED(read_bytes(little_endian(2, 8) + "[]"), "not a JSON object");
}

TEST_CASE("a file that is cut off anywhere is refused by name") {
  const std::string data = bytes_of({1.0F, 2.0F});
  for (const std::string& whole : {npy("<f4", "(2,)", data), npy("<f4", "(2,)", data, false, 2),
                                   safetensors(entry("", "F32", "[2]", 0, 8), data)}) {
    CHECK_EQ(values_of(must(read_bytes(whole))), Numbers{1, 2});
    for (size_t length = 0; length < whole.size(); ++length) {
      CHECK_REFUSED(TensorFile::open(put("cut", whole.substr(0, length))), "/cut'");
    }
    const TensorFile opened = must(TensorFile::open(put("shrinks", whole)));
    fs::resize_file(opened.path(), whole.size() - 1);
    CHECK_REFUSED(opened.read(""), "truncated");
  }
}

TEST_CASE("what is no tensor file is called by its name") {
  CHECK_REFUSED(read_bytes(""), "is empty");
  CHECK_REFUSED(read_bytes("PK\3\4 and more"), "a zip archive");
  CHECK_REFUSED(read_bytes("\x80\4 and more"), "a Python pickle");
  CHECK_REFUSED(read_bytes("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
  CHECK_REFUSED(read_bytes("1,2,3\n4,5,6\n"), "is text");
  CHECK_REFUSED(TensorFile::open(scratch_folder()), "is a folder");
  CHECK(absl::IsNotFound(TensorFile::open(scratch_folder() / "absent").status()));
}

TEST_CASE("one tensor comes out of a file of many gigabytes and many names") {
  constexpr u64 kTensors = 40000;
  constexpr u64 kEach = 1 << 18;
  std::string entries =
      entry("lm_head.weight", "F32", "[2]", kTensors * kEach, kTensors * kEach + 8);
  for (u64 i = 0; i < kTensors; ++i) {
    entries +=
        "," + entry(absl::StrCat("experts.", i), "U8", "[512,512]", i * kEach, (i + 1) * kEach);
  }
  const std::string path = put("large.safetensors", safetensors(entries, ""));
  // A hole, which takes no room on the disk.
  fs::resize_file(path, fs::file_size(path) + kTensors * kEach);
  std::ofstream(path, std::ios::binary | std::ios::app) << bytes_of({3.0F, 4.0F});

  const TensorFile file = must(TensorFile::open(path));
  CHECK_EQ(values_of(must(file.read("lm_head.weight"))), Numbers{3, 4});
  const absl::Status missing = file.read("head.weight").status();
  CHECK_REFUSED(missing, "it holds lm_head.weight, experts.");
  CHECK_REFUSED(missing, "and 39961 more");
  fs::remove(path);
}

TEST_CASE("written files are laid out as other readers expect, and read back") {
  const HostTensor row = must(HostTensor::of(DType::kF32, {2}, Numbers{1, 2}));
  const HostTensor flag = filled(DType::kU8, {1}, 7);
  const std::string path = scratch_folder() / "written";
  REQUIRE_OK(write_npy(path, row));
  CHECK_EQ(must(read_file(path)), npy("<f4", "(2,)", bytes_of({1.0F, 2.0F})));

  REQUIRE_OK(write_safetensors(path, {{"a", &flag}, {"b", &row}}, {{"format", "pt"}}));
  const std::string bytes = must(read_file(path));
  CHECK(bytes.ends_with(bytes_of({1.0F, 2.0F}) + "\7"));
  CHECK_EQ((bytes.size() - 9) % 8, 0);
  CHECK_EQ(must(TensorFile::open(path)).metadata(), Metadata{{"format", "pt"}});

  for (const Sample& sample : samples()) {
    const HostTensor tensor = must(HostTensor::normal(sample.dtype, {3, 5}, 1));
    REQUIRE_OK(write_safetensors(path, {{"x", &tensor}}));
    CHECK(same_bits(must(must(TensorFile::open(path)).read("x")), tensor));
    if (sample.npy_name.empty()) {
      CHECK_REFUSED(write_npy(path, tensor), "which NumPy lacks");
    } else {
      REQUIRE_OK(write_npy(path, tensor));
      CHECK(same_bits(must(must(TensorFile::open(path)).read("")), tensor));
    }
  }
  CHECK_REFUSED(write_safetensors(path, {{"\xff", &row}}), "UTF-8");
  CHECK_REFUSED(write_safetensors(path, {{"__metadata__", &row}}), "cannot hold");
}

// As on a disk that fills up after 16 bytes.
absl::Status write_with_little_room(const std::string& path, const std::string& contents) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit little{16, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &little);
  absl::Status status = write_file(path, contents);
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  return status;
}

TEST_CASE("a file is written whole or not at all") {
  const fs::path folder = scratch_folder() / "atomic";
  const std::string path = folder / "out";
  CHECK_REFUSED(check_writable(path), "No such file");
  fs::create_directory(folder);
  CHECK_REFUSED(write_file(folder, "new"), "Is a directory");
  CHECK_REFUSED(write_with_little_room(path, std::string(100, 'x')), "cannot write");
  CHECK(fs::is_empty(folder));

  REQUIRE_OK(write_file(path, "old"));
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  CHECK_REFUSED(write_with_little_room(path, std::string(100, 'x')), "cannot write");
  CHECK_EQ(must(read_file(path)), "old");

  const InputFile reader = must(InputFile::open(path));
  REQUIRE_OK(write_file(path, "new"));
  CHECK_EQ(must(reader.read(0, 3)), "old");
  CHECK_EQ(must(read_file(path)), "new");
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_CASE("a write goes through a link, even to a file that is not there yet") {
  const fs::path link = scratch_folder() / "link";
  fs::create_symlink("target", link);
  for (const char* contents : {"first", "second"}) {
    REQUIRE_OK(write_file(link, contents));
    CHECK(fs::is_symlink(link));
    CHECK_EQ(must(read_file(scratch_folder() / "target")), std::string(contents));
  }
}

}  // namespace
}  // namespace tilepipe::testing
