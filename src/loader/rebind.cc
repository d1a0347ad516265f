#include "loader/rebind.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <span>

#include "base/file_descriptor.h"
#include "base/library.h"

namespace skua::loader {
namespace {

// A library's file, mapped so that changes stay private.
class Image {
 public:
  explicit Image(const std::string& path) {
    const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    struct stat facts {};
    void* bytes = MAP_FAILED;
    if (file && fstat(file.get(), &facts) == 0)
      bytes = mmap(nullptr, facts.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file.get(), 0);
    if (bytes == MAP_FAILED) {
      error_ = errno;
    } else {
      bytes_ = {static_cast<char*>(bytes), static_cast<std::size_t>(facts.st_size)};
    }
  }
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;
  ~Image() {
    if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  }

  int error() const { return error_; }

  // Empty if it does not lie within the file.
  template <class Entry>
  std::span<Entry> table(std::size_t offset, std::size_t bytes) const {
    if (offset > bytes_.size() || bytes > bytes_.size() - offset) return {};
    return {reinterpret_cast<Entry*>(bytes_.data() + offset), bytes / sizeof(Entry)};
  }

 private:
  std::span<char> bytes_;
  int error_ = 0;
};

struct Tables {
  std::span<Elf64_Dyn> dynamic;
  std::span<Elf64_Sym> symbols;
  std::span<char> names;
  std::span<char> loaded;  // the start of the file, without the debug information

  const char* name(std::size_t offset) const { return offset < names.size() ? &names[offset] : ""; }
};

std::optional<Tables> take_tables(const Image& image) {
  const auto header = image.table<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr));
  if (header.empty() || std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) != 0) return std::nullopt;
  Elf64_Ehdr& elf = header[0];
  Tables tables;
  const auto sections = image.table<Elf64_Shdr>(elf.e_shoff, elf.e_shnum * sizeof(Elf64_Shdr));
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == SHT_DYNAMIC)
      tables.dynamic = image.table<Elf64_Dyn>(section.sh_offset, section.sh_size);
    if (section.sh_type != SHT_DYNSYM || section.sh_link >= sections.size()) continue;
    tables.symbols = image.table<Elf64_Sym>(section.sh_offset, section.sh_size);
    tables.names = image.table<char>(sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
  }
  std::size_t end = 0;
  for (const Elf64_Phdr& segment : image.table<Elf64_Phdr>(elf.e_phoff, elf.e_phnum * sizeof(Elf64_Phdr)))
    end = std::max<std::size_t>(end, segment.p_offset + segment.p_filesz);
  tables.loaded = image.table<char>(0, end);
  elf.e_shoff = elf.e_shnum = elf.e_shstrndx = 0;
  if (tables.dynamic.empty() || tables.loaded.empty() || tables.names.empty() || tables.names.back() != '\0')
    return std::nullopt;
  return tables;
}

bool matches(const char* pattern, const char* name) { return fnmatch(pattern, name, 0) == 0; }

void drop_dependencies(const Tables& tables) {
  for (Elf64_Dyn& entry : tables.dynamic) {
    if (entry.d_tag != DT_NEEDED) continue;
    const char* name = tables.name(entry.d_un.d_val);
    if (matches("libuc[mpst][-.]*", name) || matches("libskuacore.*", name)) {
      entry.d_tag = DT_SYMBOLIC;  // its own definitions come before another copy's
    } else if (find_loaded(name) == nullptr) {
      // $ORIGIN means nothing to the copy. This library has the same search path, and a real folder.
      dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    }
  }
}

// The dynamic linker does not look up a local symbol, and adds no load address to an absolute one.
void fix_address(Elf64_Sym& symbol, void* address) {
  symbol.st_info = ELF64_ST_INFO(STB_LOCAL, STT_NOTYPE);
  symbol.st_shndx = SHN_ABS;
  symbol.st_value = reinterpret_cast<Elf64_Addr>(address);
}

Result<> bind_symbols(const Tables& tables, const ucx::Instance& ucx, void* core) {
  for (Elf64_Sym& symbol : tables.symbols) {
    const char* name = tables.name(symbol.st_name);
    const bool ours = std::strstr(name, "skua") != nullptr;
    const unsigned binding = ELF64_ST_BIND(symbol.st_info);
    const unsigned type = ELF64_ST_TYPE(symbol.st_info);
    const bool imported = symbol.st_shndx == SHN_UNDEF && (ours || matches("uc[mst]_*", name));
    // The static of an inline function is otherwise one for the whole process.
    const bool unique = ours && binding == STB_GNU_UNIQUE;
    if (!imported && !unique) continue;

    void* address = !ours ? ucx.symbol(name) : core != nullptr ? dlsym(core, name) : nullptr;
    if (address != nullptr && type == STT_TLS) {
      return fail(UCS_ERR_UNSUPPORTED, "it shares the thread-local {} with the core", name);
    } else if (address != nullptr || binding == STB_WEAK) {
      fix_address(symbol, address);
    } else if (unique) {
      symbol.st_info = ELF64_ST_INFO(STB_GLOBAL, type);
    } else {
      return fail(UCS_ERR_UNSUPPORTED, "it needs {}, which is missing", name);
    }
  }
  return {};
}

Result<void*> open_from_memory(const std::string& name, std::span<const char> bytes) {
  FileDescriptor copy(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!copy) return system_failure("memfd_create", errno);
  while (!bytes.empty()) {
    const ssize_t written = write(copy.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return system_failure("writing a memfd", errno);
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
  // A debugger would take /proc/self for itself. And dlopen returns any library that was once opened under
  // the same name, so each copy spells its own differently.
  static std::atomic<int> copies = 0;
  std::error_code error;
  std::string path = std::filesystem::canonical("/proc/self/fd", error);
  if (error) return system_failure("finding /proc/self/fd", error.value());
  for (int dots = ++copies; dots > 0; --dots) path += "/.";
  void* library =
      dlopen(fmt::format("{}/{}", path, copy.get()).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) return fail(UCS_ERR_NO_ELEM, "{}", dlerror());
  copy.release();
  return library;
}

Result<void*> rebind(const std::string& path, const ucx::Instance& ucx, void* core) {
  const Image image(path);
  if (image.error() != 0) return system_failure("reading it", image.error());
  const auto tables = take_tables(image);
  if (!tables) return fail(UCS_ERR_INVALID_PARAM, "it is damaged; install skua again");
  drop_dependencies(*tables);
  SKUA_TRY(bind_symbols(*tables, ucx, core));
  return open_from_memory(path.substr(path.rfind('/') + 1), tables->loaded);
}

}  // namespace

Result<void*> open_rebound(const std::string& path, const ucx::Instance& ucx, void* core) {
  auto library = rebind(path, ucx, core);
  if (library) return library;
  return fail(library.error().status, "cannot bind {} to the UCX of {}: {}", path, ucx.path(),
              library.error().message);
}

}  // namespace skua::loader
