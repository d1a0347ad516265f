#include <sys/resource.h>

#include "gtest/tl/wire/remote_rank.h"

int main(int argc, char** argv) {
  using namespace skua::test;
  if (RemoteRank::is_one(argc, argv)) return RemoteRank::serve(argv);
  // The common default, and few enough to use up.
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = std::min<rlim_t>(descriptors.rlim_cur, 1024);
  setrlimit(RLIMIT_NOFILE, &descriptors);

  std::string transports = wire_name();
  if (skua::bench::device_count(Memory::cuda) > 0) transports += ",skua_cuda";
  if (skua::bench::device_count(Memory::rocm) > 0) transports += ",skua_rocm";
  setenv("UCX_TLS", transports.c_str(), 1);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
