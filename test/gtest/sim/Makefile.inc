check_PROGRAMS += test_sim
test_sim_CPPFLAGS = $(TEST_CPPFLAGS)
test_sim_LDFLAGS = $(TEST_LINK_FLAGS) -Wl,-rpath-link,stage/sim
test_sim_LDADD = stage/sim/cuda/libcuda.so.1 stage/sim/rocm/libhsa-runtime64.so.1 \
	$(VERBS_LIBS) -lgtest_main $(GTEST_LIBS) -ldl
test_sim_SOURCES = \
	test/gtest/sim/drivers_test.cc test/gtest/sim/fixture.h test/gtest/sim/verbs_test.cc
