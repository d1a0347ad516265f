# The last command runs only if the script breaks, after which gdb would report success.
ABI_HEADER = $(srcdir)/src/base/ucx/abi.h
ABI_LIBDIR = $(ucx_libdir)
.PHONY: check-abi
check-abi: $(plugin_LTLIBRARIES)
	@ABI_HEADER='$(ABI_HEADER)' ABI_COMPILE='$(CXX) $(UCX_CPPFLAGS) $(CPPFLAGS) -std=c++20' ABI_LIBDIR='$(ABI_LIBDIR)' \
	  ABI_SOURCES='$(srcdir)/src' ABI_USERS='$(plugin_LTLIBRARIES:%.la=.libs/%.so)' \
	  gdb -nx -batch -x $(srcdir)/test/abi/check_abi.py -ex 'quit 2'
