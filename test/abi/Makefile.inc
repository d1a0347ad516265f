# The last command runs only if the script breaks, after which gdb would report success.
ABI_HEADER = $(srcdir)/src/base/ucx/abi.h
.PHONY: check-abi
check-abi:
	@ABI_HEADER='$(ABI_HEADER)' ABI_COMPILE='$(CXX) $(UCX_CPPFLAGS) $(CPPFLAGS) -std=c++20' ABI_LIBDIR='$(ucx_libdir)' \
	  gdb -nx -batch -x $(srcdir)/test/abi/check_abi.py -ex 'quit 2'
