if HAVE_TESTS
TEST_CPPFLAGS = $(AM_CPPFLAGS) -iquote $(srcdir)/test -iquote $(srcdir)/bench $(CUDA_CPPFLAGS) $(HIP_CPPFLAGS) $(GTEST_CFLAGS)
TEST_LINK_FLAGS = $(AM_LDFLAGS) -no-install
TEST_LIBS = libskuacore.la $(CORE_LIBS) -lgtest_main $(GTEST_LIBS) -lrapidcheck -ldl
# Unoptimised, tests compile in a third of the time.
test/gtest/%.o: CXXFLAGS += -O0

include test/gtest/api/Makefile.inc
include test/gtest/base/host/Makefile.inc
include test/gtest/md/Makefile.inc
include test/gtest/sim/Makefile.inc
include test/gtest/tl/Makefile.inc
include test/gtest/tools/Makefile.inc
endif
