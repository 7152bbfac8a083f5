#include "report.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "headwise/c_api.h"

namespace headwise::ggml {
namespace {

std::atomic<std::uint64_t> calls = 0;

/// `headwise llama run` listens on this abstract socket, and explains it if the program ends without a line from us.
void tell_launcher() {
#ifdef __linux__
  const char* setting = std::getenv("HEADWISE_GGML_LAUNCHER");
  if (setting == nullptr) return;
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = std::string_view(setting).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sender < 0) return;
  (void)sendto(sender, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
               offsetof(sockaddr_un, sun_path) + 1 + length);
  close(sender);
#endif
}

}  // namespace

void say(std::string_view what, std::string_view detail) noexcept try {
  // Never destroyed: a host's threads may still compute while it exits.
  static auto& mutex = *new std::mutex;
  static auto& said = *new std::set<std::string>;
  const std::string line = std::string("headwise: ").append(what).append(detail).append("\n");
  const std::scoped_lock lock(mutex);
  if (!said.insert(line).second) return;
  (void)std::fputs(line.c_str(), stderr);
  tell_launcher();
} catch (const std::exception&) {
  (void)std::fputs("headwise: there is no memory for a message\n", stderr);
}

void count_call() noexcept {
  if (calls.fetch_add(1, std::memory_order_relaxed) == 0) say("attention runs on Headwise ", headwise_version());
}

}  // namespace headwise::ggml

/// The operations computed in this process.
extern "C" [[gnu::visibility("default")]] std::uint64_t headwise_ggml_calls() { return headwise::ggml::calls; }
