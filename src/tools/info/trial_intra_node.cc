#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <ucs/debug/log_def.h>

#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <mutex>

#include "tools/info/trials.h"
#include "tools/info/ucp_end.h"
#include "tools/info/ucx_side.h"

// An initiator gets from and puts to a target, which is a second process. For each trial it sends a Request
// and then a byte that asks for the check of the put. The target answers each with a Reply.
namespace skua::info {
namespace {

using Outcome = Trial::Outcome;

// Several of the relay's fragments, and an odd end.
constexpr std::size_t kBytes = (std::size_t{9} << 20) + 3;
constexpr std::uint64_t kGetSeed = 1;
constexpr std::uint64_t kPutSeed = 2;

struct Request {
  char vendor[32];
  int device;
  Route route;
  bool by_descriptor;
};

struct Reply {
  char error[256];  // empty for none
  UcpEnd::RemoteBuffer remote;
};

Request request_for(const IntraNodeTrial& trial, const std::string& vendor, int device) {
  Request request{{}, device, trial.route, trial.by_descriptor};
  vendor.copy(request.vendor, sizeof request.vendor - 1);
  return request;
}

template <class Message>
bool send_to(int socket, const Message& message) {
  return send(socket, &message, sizeof message, MSG_NOSIGNAL) == sizeof message;
}

template <class Message>
bool receive_from(int socket, Message& message) {
  return TEMP_FAILURE_RETRY(recv(socket, &message, sizeof message, 0)) == sizeof message;
}

bool is_readable(int socket) {
  pollfd watched{socket, POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

// A status does not say why a route was refused, and skua's log does. Any thread may log.
class LastWarning {
 public:
  static void start() { ucs_log_push_handler(keep); }

  static std::string take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(text_, {});
  }

 private:
  static constexpr std::string_view kOurs = "skua: ";
  // It is the trial that allows one route only, and not the user. The cause follows.
  static constexpr std::string_view kOwnSetting = "UCX_SKUA_ROUTES leaves out staged. ";

  static ucs_log_func_rc_t keep(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                                const char* format, va_list arguments) {
    if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
    char line[512];
    std::vsnprintf(line, sizeof line, format, arguments);
    std::string_view text = line;
    const std::lock_guard lock(mutex_);
    if (text.starts_with(kOurs)) {
      const std::size_t setting = text.find(kOwnSetting);
      text.remove_prefix(setting != std::string_view::npos ? setting + kOwnSetting.size() : kOurs.size());
      text_ = text;
    }
    return ucs_global_opts.log_component.log_level > UCS_LOG_LEVEL_WARN ? UCS_LOG_FUNC_RC_CONTINUE
                                                                        : UCS_LOG_FUNC_RC_STOP;
  }

  static inline std::mutex mutex_;
  static inline std::string text_;
};

// What both processes do alike.
class Side {
 public:
  Side() {
    LastWarning::start();
    for (const PluginAnswer& plugin : load_plugins().plugins) {
      if (!plugin.path.empty() && plugin.name != "rc") transports_ += "skua_" + plugin.name + ",";
    }
  }

  Result<ucp_context_h> context_for(Route route) {
    if (!contexts_.contains(route)) contexts_.emplace(route, open_context(transports_, "all", route));
    return contexts_.at(route);
  }

  // The relay is tried on memory that needs it, where the vendor has any that skua can allocate.
  static Result<GpuBuffer> allocate(const Request& request) {
    const md::Runtime* runtime = runtime_named(request.vendor);
    const bool managed = request.route == Route::relay && runtime != nullptr && runtime->has_managed_memory();
    return GpuBuffer::allocate({request.vendor, request.device, ""}, kBytes,
                               request.by_descriptor ? md::MemoryKind::vmm
                               : managed             ? md::MemoryKind::managed
                                                     : md::MemoryKind::device);
  }

 private:
  std::string transports_;
  std::map<Route, Result<ucp_context_h>> contexts_;
};

Result<> fill(const GpuBuffer& buffer, std::uint64_t seed) {
  auto bytes = make_pattern(kBytes, seed);
  return buffer.copy(md::Direction::to_device, bytes);
}

Result<> check(const GpuBuffer& buffer, std::uint64_t seed, const char* after) {
  std::vector<std::byte> found(kBytes);
  SKUA_TRY(buffer.copy(md::Direction::to_host, found));
  return compare(found, make_pattern(kBytes, seed), after);
}

// Sends the first reply, unless it fails before. Its result is the last reply.
Result<> serve(Side& side, int socket, const Request& request) {
  const auto context = side.context_for(request.route);
  SKUA_TRY(context);
  const auto buffer = Side::allocate(request);
  SKUA_TRY(buffer);
  SKUA_TRY(fill(*buffer, kGetSeed));
  UcpEnd end(*context, nullptr);
  const auto remote = end.offer(buffer->address(), kBytes);
  SKUA_TRY(remote);
  send_to(socket, Reply{{}, *remote});
  while (!is_readable(socket)) end.progress();
  if (char asked = 0; !receive_from(socket, asked)) _exit(0);
  return check(*buffer, kPutSeed, "a put");
}

[[noreturn]] void be_target(int socket) try {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Side side;
  for (Request request{}; receive_from(socket, request);) {
    Reply reply{};
    if (const Result<> served = serve(side, socket, request); !served)
      served.error().message.copy(reply.error, sizeof reply.error - 1);
    send_to(socket, reply);
  }
  _exit(0);
} catch (...) {
  _exit(1);  // it must not return into the initiator's code
}

class Initiator {
 public:
  explicit Initiator(int socket) : socket_(socket) {}

  void run(IntraNodeTrial& trial) {
    outcome_ = Outcome::undecided;
    if (const Result<> done = attempt(trial); !done) trial.detail = done.error().message;
    trial.outcome = outcome_;
  }

 private:
  Error target_died() {
    outcome_ = Outcome::died;
    return fail(UCS_ERR_CONNECTION_RESET, "the second process crashed");
  }

  template <class Message>
  Result<UcpEnd::RemoteBuffer> ask(const Message& message) {
    Reply reply{};
    if (!send_to(socket_, message) || !receive_from(socket_, reply)) return target_died();
    if (*reply.error != '\0') return fail(UCS_ERR_IO_ERROR, "{}", reply.error);
    return reply.remote;
  }

  Result<> attempt(const IntraNodeTrial& trial) {
    const auto context = side_.context_for(trial.route);
    SKUA_TRY(context);
    const auto buffer = Side::allocate(request_for(trial, trial.vendor, trial.device));
    SKUA_TRY(buffer);
    SKUA_TRY(fill(*buffer, 0));
    const auto remote = ask(request_for(trial, trial.peer_vendor, trial.peer_device));
    SKUA_TRY(remote);

    const std::uint64_t before = bytes_moved(trial.route);
    const Result<> moved = move_both_ways(*context, *remote, *buffer, trial.route);
    const auto arrived = ask(char{});
    if (outcome_ == Outcome::died) return target_died();
    SKUA_TRY(moved);
    outcome_ = Outcome::fault;
    SKUA_TRY(arrived);
    const bool counted = bytes_moved(trial.route) - before == 2 * kBytes;
    outcome_ = counted ? Outcome::verified : Outcome::undecided;
    if (!counted) return fail(UCS_ERR_UNSUPPORTED, "UCX did not give the bytes to that route");
    return {};
  }

  Result<> move_both_ways(ucp_context_h context, const UcpEnd::RemoteBuffer& remote, const GpuBuffer& buffer,
                          Route route) {
    UcpEnd end(context, [&] { return is_readable(socket_) ? target_died() : Result<>(); });
    SKUA_TRY(end.connect(remote));
    // A job takes the next route after an error, and staging is the last.
    const auto explained = [&](const Result<>& result) -> Result<> {
      const std::string warning = LastWarning::take();
      if (result || outcome_ == Outcome::died) return result;
      outcome_ = route == Route::staged ? Outcome::fault : Outcome::refused;
      return warning.empty() ? result.error() : Error{result.error().status, warning};
    };
    LastWarning::take();
    SKUA_TRY(explained(end.get(buffer.address(), kBytes)));
    outcome_ = Outcome::fault;
    SKUA_TRY(check(buffer, kGetSeed, "a get"));
    SKUA_TRY(fill(buffer, kPutSeed));
    return explained(end.put(buffer.address(), kBytes));
  }

  int socket_;
  Side side_;
  Outcome outcome_ = Outcome::undecided;
};

}  // namespace

void try_intra_node(const std::function<IntraNodeTrial*()>& next, const Announce& announce) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
    throw std::system_error(errno, std::generic_category(), "socketpair");
  FileDescriptor own(ends[0]);
  FileDescriptor targets(ends[1]);
  const pid_t target = fork();  // before any driver starts
  if (target < 0) throw std::system_error(errno, std::generic_category(), "fork");
  (target == 0 ? own : targets).reset();
  if (target == 0) be_target(targets.get());

  Initiator initiator(own.get());
  while (IntraNodeTrial* trial = next()) {
    announce("moving bytes between two processes");
    initiator.run(*trial);
    if (trial->outcome == Outcome::died) return;
  }
}

}  // namespace skua::info
