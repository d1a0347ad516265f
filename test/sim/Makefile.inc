EXTRA_DIST += .ci/run .clang-format .clang-tidy docs/testing.md test/suites \
	$(addprefix contrib/,build check deps lint quickstart rdma-vm vm with-build)

if HAVE_SIM
# Listed as programs, these libraries are linked in place under their real names, and never installed.
SIMULATORS = \
	stage/sim/libskuasim.so stage/sim/libskuasimverbs.so stage/sim/liblargepages.so \
	stage/sim/cuda/libcuda.so.1 stage/sim/cuda/libcudart.so.13 \
	stage/sim/nvml/libnvidia-ml.so.1 \
	stage/sim/rocm/libhsa-runtime64.so.1 stage/sim/rocm/libamdhip64.so
noinst_PROGRAMS += $(SIMULATORS)
sim: $(SIMULATORS)

test/sim/%.o: AM_CPPFLAGS += -iquote $(srcdir)/test $(CUDA_CPPFLAGS) $(HIP_CPPFLAGS)
test/sim/%.o: AM_CXXFLAGS += -fPIC
test/sim/%.o: CXXFLAGS += -Og
SIM_LINK = $(CXX) $(CXXFLAGS) $(LDFLAGS) -shared -pthread -o $@ -Wl,-soname,$(@F) \
	-Wl,-z,nodelete,-Bsymbolic-functions,--as-needed,-rpath,'$$ORIGIN:$$ORIGIN/..'

stage_sim_libskuasim_so_LINK = $(SIM_LINK)
stage_sim_libskuasim_so_SOURCES = \
	test/sim/control.h \
	test/sim/core/dmabuf.cc test/sim/core/dmabuf.h \
	test/sim/core/engine.cc test/sim/core/engine.h \
	test/sim/core/memory.cc test/sim/core/memory.h \
	test/sim/core/nic.cc test/sim/core/nic.h \
	test/sim/core/sharing.cc test/sim/core/sharing.h \
	test/sim/core/state.cc test/sim/core/state.h

stage_sim_cuda_libcuda_so_1_LINK = $(SIM_LINK)
stage_sim_cuda_libcuda_so_1_LDADD = stage/sim/libskuasim.so
stage_sim_cuda_libcuda_so_1_SOURCES = \
	test/sim/cuda/device.cc test/sim/cuda/driver.h test/sim/cuda/ipc.cc test/sim/cuda/memory.cc \
	test/sim/cuda/capture.cc test/sim/cuda/kernel.cc test/sim/cuda/stream.cc test/sim/cuda/vmm.cc

stage_sim_cuda_libcudart_so_13_LINK = $(SIM_LINK) -Wl,--default-symver
stage_sim_cuda_libcudart_so_13_LDADD = stage/sim/cuda/libcuda.so.1
stage_sim_cuda_libcudart_so_13_SOURCES = test/sim/cuda/runtime.cc

stage_sim_nvml_libnvidia_ml_so_1_LINK = $(SIM_LINK)
stage_sim_nvml_libnvidia_ml_so_1_SOURCES = test/sim/cuda/management.cc

stage_sim_rocm_libhsa_runtime64_so_1_LINK = $(SIM_LINK)
stage_sim_rocm_libhsa_runtime64_so_1_LDADD = stage/sim/libskuasim.so
stage_sim_rocm_libhsa_runtime64_so_1_SOURCES = test/sim/rocm/agents.cc test/sim/rocm/hsa.h test/sim/rocm/memory.cc

stage_sim_rocm_libamdhip64_so_LINK = $(SIM_LINK)
stage_sim_rocm_libamdhip64_so_LDADD = stage/sim/rocm/libhsa-runtime64.so.1 stage/sim/libskuasim.so
stage_sim_rocm_libamdhip64_so_SOURCES = test/sim/rocm/hip.cc

if HAVE_KFD
SIMULATORS += stage/sim/libskuasimkfd.so
test/sim/kfd/%.o: AM_CPPFLAGS += $(KFD_CPPFLAGS)
stage_sim_libskuasimkfd_so_LINK = $(SIM_LINK)
stage_sim_libskuasimkfd_so_LDADD = stage/sim/libskuasim.so
stage_sim_libskuasimkfd_so_SOURCES = \
	test/sim/kfd/driver.h test/sim/kfd/interposer.cc test/sim/kfd/memory.cc \
	test/sim/kfd/queues.cc test/sim/kfd/topology.cc
endif

test/sim/large_pages.o: CXXFLAGS += -fno-sanitize=all
stage_sim_liblargepages_so_LINK = $(SIM_LINK) -fno-sanitize=all
stage_sim_liblargepages_so_SOURCES = test/sim/large_pages.cc

# Every process of the virtual machine loads the interposer, so it does without libstdc++ and sanitizers.
test/sim/verbs.o test/sim/nic_profile.o: CXXFLAGS += -O2 -fno-exceptions -fno-sanitize=all
stage_sim_libskuasimverbs_so_LINK = $(SIM_LINK) -fno-sanitize=all
stage_sim_libskuasimverbs_so_SOURCES = test/sim/nic_profile.cc test/sim/nic_profile.h test/sim/verbs.cc
endif
