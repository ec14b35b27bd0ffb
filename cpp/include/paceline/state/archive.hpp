// Named state as plain data. A class lists its fields once, in `void store(Archive&)`, and that one
// function both saves and loads them. Damaged state throws std::invalid_argument, naming the field.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace paceline {

inline constexpr std::int64_t kFormatVersion = 4;
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 53;

// What strict JSON can hold. A record is a list of [name, value] pairs, and not a map: loaders that
// go by keys, as torch.distributed.checkpoint does, then take it as one item whatever it holds.
struct Value {
  using List = std::vector<Value>;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, std::vector<double>, List>
      data;

  bool is_none() const { return data.index() == 0; }
};

class Archive {
 public:
  Archive() = default;                              // For saving.
  Archive(const Value& record, std::string place);  // For loading. `record` must outlive it.

  bool loading() const { return source_ != nullptr; }
  bool has(std::string_view name) const { return find(name) != nullptr; }
  const Value& at(std::string_view name) const;  // Requires loading().
  Value take() { return {std::move(saved_)}; }

  // A bool, a std::int64_t, a double, a string, a Value, or anything with store(); or an optional,
  // a vector or an array of those. A double may be NaN or infinite.
  template <class T>
  void field(std::string_view name, T& value) {
    if (loading()) return unpack(at(name), place_of(name), value);
    Value::List pair(2);
    pair[0].data = std::string(name);
    pair[1] = pack(value);
    saved_.push_back({std::move(pair)});
  }

  // These also refuse what is out of range, or not finite.
  void count(std::string_view name, std::int64_t& value, std::int64_t most = kMaxCount);
  void count(std::string_view name, std::optional<std::int64_t>& value);
  void finite(std::string_view name, double& value);
  void finite(std::string_view name, std::optional<double>& value);
  void finite(std::string_view name, std::vector<double>& values, std::size_t most);
  void within(std::string_view name, double& value, double least, double most);
  void require(bool holds, std::string_view name, std::string_view rule) const;

  template <class T>
  static Value pack(const T& part) {
    Archive archive;
    const_cast<T&>(part).store(archive);  // Saving changes nothing.
    return archive.take();
  }

  template <class T>
  static void unpack(const Value& saved, const std::string& place, T& part) {
    Archive archive(saved, place);
    part.store(archive);
  }

  static Value pack(bool value) { return {value}; }
  static Value pack(std::int64_t value) { return {value}; }
  static Value pack(double value);
  static Value pack(const std::string& value) { return {value}; }
  static Value pack(const std::vector<double>& values);
  static Value pack(const Value& value) { return value; }

  static void unpack(const Value& saved, const std::string& place, bool& value);
  static void unpack(const Value& saved, const std::string& place, std::int64_t& value);
  static void unpack(const Value& saved, const std::string& place, double& value);
  static void unpack(const Value& saved, const std::string& place, std::string& value);
  static void unpack(const Value& saved, const std::string& place, std::vector<double>& values);
  static void unpack(const Value& saved, const std::string&, Value& value) { value = saved; }

  template <class T>
  static Value pack(const std::optional<T>& value) {
    return value ? pack(*value) : Value{};
  }

  template <class T>
  static void unpack(const Value& saved, const std::string& place, std::optional<T>& value) {
    if (saved.is_none()) return value.reset();
    unpack(saved, place, value.emplace());
  }

  template <class T>
  static Value pack(const std::vector<T>& items) {
    Value::List list;
    for (const T& item : items) list.push_back(pack(item));
    return {std::move(list)};
  }

  template <class T>
  static void unpack(const Value& saved, const std::string& place, std::vector<T>& items) {
    items.clear();
    for (const Value& item : list_in(saved, place)) {
      const std::string item_place = place + "[" + std::to_string(items.size()) + "]";
      unpack(item, item_place, items.emplace_back());
    }
  }

  template <class T, std::size_t N>
  static Value pack(const std::array<T, N>& items) {
    return pack(std::vector<T>(items.begin(), items.end()));
  }

  template <class T, std::size_t N>
  static void unpack(const Value& saved, const std::string& place, std::array<T, N>& items) {
    std::vector<T> all;
    unpack(saved, place, all);
    check_size(place, all.size(), N);
    for (std::size_t i = 0; i < N; ++i) items[i] = std::move(all[i]);
  }

  // Many small records are stored as rows: their values, in order, without the names.
  template <class... Cells>
  static Value pack_row(const Cells&... cells) {
    return {Value::List{pack(cells)...}};
  }

  template <class... Cells>
  static void unpack_row(const Value& saved, const std::string& place, Cells&... cells) {
    const Value::List& row = list_in(saved, place);
    check_size(place, row.size(), sizeof...(cells));
    auto cell = row.begin();
    (unpack(*cell++, place, cells), ...);
  }

  static const Value::List& list_in(const Value& saved, const std::string& place);

 private:
  static void check_size(const std::string& place, std::size_t size, std::size_t expected);
  const Value* find(std::string_view name) const;
  std::string place_of(std::string_view name) const;

  const Value::List* source_ = nullptr;
  std::string place_;
  Value::List saved_;
};

// The version of a whole stored state. Refuses one that is newer than kFormatVersion.
std::int64_t version_of(const Value& state);

}  // namespace paceline
