check_PROGRAMS += gpu_test
gpu_test_CPPFLAGS = $(TEST_CPPFLAGS)
gpu_test_LDFLAGS = $(TEST_LINK_FLAGS)
gpu_test_LDADD = $(VENDOR_LIBS) libbenchmemory.la $(TEST_LIBS) -lucp
gpu_test_SOURCES = \
	test/gpu/cuda_application.h \
	test/gtest/md/gpu/gpu_fixture.h \
	test/gtest/md/gpu/cuda_test.cc \
	test/gtest/md/gpu/domain_test.cc \
	test/gtest/md/gpu/fault_test.cc \
	test/gtest/md/gpu/runtime_test.cc \
	test/gtest/md/gpu/sharing_test.cc \
	test/gtest/md/gpu/ucp_test.cc

check_PROGRAMS += copy_strategies
copy_strategies_CPPFLAGS = $(TEST_CPPFLAGS)
copy_strategies_LDFLAGS = $(TEST_LINK_FLAGS)
copy_strategies_LDADD = libmdcuda.la libskuacore.la $(CORE_LIBS) -ldl
copy_strategies_SOURCES = test/gpu/copy_strategies.cc test/gpu/cuda_application.h

check_PROGRAMS += copy_batches
copy_batches_CPPFLAGS = $(TEST_CPPFLAGS)
copy_batches_LDFLAGS = $(TEST_LINK_FLAGS)
copy_batches_LDADD = libmdcuda.la libbenchmemory.la libskuacore.la $(CORE_LIBS) -ldl
copy_batches_SOURCES = test/gpu/copy_batches.cc

check_PROGRAMS += rocm_test
rocm_test_CPPFLAGS = $(TEST_CPPFLAGS)
rocm_test_LDFLAGS = $(TEST_LINK_FLAGS)
rocm_test_LDADD = libbenchmemory.la $(TEST_LIBS) -lucp
rocm_test_SOURCES = \
	test/gtest/md/rocm/application.h \
	test/gtest/md/rocm/guest_test.cc \
	test/gtest/md/rocm/hsa.h \
	test/gtest/md/rocm/memory_test.cc \
	test/gtest/md/rocm/nic_test.cc \
	test/gtest/tl/wire/uct_side.cc
