# `make mpi-check-NAME` builds the test program for the MPI in $SKUA_DEPS/NAME. The suites do that.
EXTRA_DIST += test/mpi/check.cc test/mpi/exchange.py
mpi-check-%: $(srcdir)/test/mpi/check.cc libbenchmemory.la
	$(AM_V_GEN)$(CXX) $(BENCH_CPPFLAGS) -isystem $(SKUA_DEPS)/$*/include $(AM_CXXFLAGS) $(CXXFLAGS) -O0 $< \
	  $(LDFLAGS) .libs/libbenchmemory.a $(SKUA_DEPS)/$*/lib/libmpi.so -Wl,--allow-shlib-undefined \
	  -Wl,-rpath,$(SKUA_DEPS)/$*/lib -ldl -o $@
