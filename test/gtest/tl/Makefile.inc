check_PROGRAMS += stage_test
stage_test_CPPFLAGS = $(TEST_CPPFLAGS)
stage_test_LDFLAGS = $(TEST_LINK_FLAGS)
stage_test_LDADD = libbenchmemory.la $(TEST_LIBS)
stage_test_SOURCES = \
	src/tl/shm/format.cc \
	test/gtest/md/registry/registry_test.cc \
	test/gtest/support/completion.h \
	test/gtest/support/log_capture.h \
	test/gtest/support/model_hardware.cc test/gtest/support/model_hardware.h \
	test/gtest/tl/formats_test.cc \
	test/gtest/tl/stage/engine_test.cc test/gtest/tl/stage/model_network.h
